import rp2_utils

LEAST = {"it": 200, "es": 300, "en": 400}
STEPS = [
    rp2_utils.Keep(lambda row: len(row["raw_content"]) > LEAST[row["doc_id"][13:15]], name="short")
]
