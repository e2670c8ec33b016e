import rp2_utils

short = rp2_utils.Keep(lambda row: len(row["raw_content"]) < 900, name="short")
