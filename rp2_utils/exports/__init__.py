"""Writing pools: one file for each shard, with dedupe across shards."""
