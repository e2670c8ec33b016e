"""The `datasets` builder, and `load_dataset` on top of it."""
