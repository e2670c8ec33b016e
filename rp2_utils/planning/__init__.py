"""`rp2 plan`."""
