"""Keeping and checking copies of the host's files, and the index of those that it lacks."""
