"""`rp2 show`."""
