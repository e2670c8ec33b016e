"""The public functions. `python -m tools.write_options` keeps their options as declared."""
