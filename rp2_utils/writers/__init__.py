"""Rows to files. Each format is one file, listed in `registry`."""
