"""Rows or tokens to a trainer: the `datasets` builder, the training stream and `TokenDataset`."""
