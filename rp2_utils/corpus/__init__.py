"""Facts about the corpus: shards, components, signals and the index of missing files."""
