"""What the corpus is and what users can ask of it. No network, and quick to import."""
