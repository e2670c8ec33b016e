"""`rp2 stats`."""
