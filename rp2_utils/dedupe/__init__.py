"""Comparing rows across shards through sorted files, in bounded memory."""
