"""What drops or changes rows: recipes, dedupe marks, masking, decontamination and users' code."""
