"""Limits on one file. Real shards reach about 200 MB inflated and 35,000 rows."""

MAX_FILE_BYTES = 4 << 30  # as transferred, and again once inflated
MAX_LINE_BYTES = 64 << 20
MAX_ROWS = 2_000_000
# A build's files are as large as its user asks, and are fetched only to be hashed.
BUILD_FOLDERS = ("train", "validation", "ids")
