"""The `rp2` command."""
