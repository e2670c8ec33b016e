"""What a job works out before it writes: the look at its lists, and its staged rows."""
