"""Near-dedupe: from minhash bands to an export of the survivors."""
