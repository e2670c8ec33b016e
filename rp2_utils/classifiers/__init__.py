"""fastText classifiers: finding a model, reading its file, and folding it into the cache."""
