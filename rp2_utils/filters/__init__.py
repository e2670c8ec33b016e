"""Filter recipes: their files, and the rules that they resolve to."""
