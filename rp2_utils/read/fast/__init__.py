"""Shortcuts that work on the bytes of JSON. Each is tested against `json.loads`."""
