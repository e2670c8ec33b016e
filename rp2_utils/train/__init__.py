"""The training stream."""
