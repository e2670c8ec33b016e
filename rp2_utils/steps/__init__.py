"""What happens to rows after the join. Each step is one file, listed in `registry`."""
