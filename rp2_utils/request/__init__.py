"""From options to rows: the reader of one shard, and what its rows depend on."""
