"""What drops or changes rows: recipes, computed signals, users' code, masking and more."""
