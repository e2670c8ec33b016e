"""From the selectors to the shards that they name. Planning needs no more than this."""
