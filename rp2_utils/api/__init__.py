"""The public functions, with their keywords spelled out for editors and mypy."""
