import rp2_utils

LEAST = 200
STEPS = [rp2_utils.Keep(lambda row: len(row["raw_content"]) > LEAST, name="short")]
