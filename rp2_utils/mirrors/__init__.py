"""Mirrors: download, verify, repair, and the index of missing files."""
