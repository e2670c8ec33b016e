"""From options to shards, and from a shard's files to rows."""
