"""Exports: one file for each shard, with a manifest and a card."""
