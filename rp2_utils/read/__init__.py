"""One shard's files to Arrow batches: check, join, dedupe and filter."""
