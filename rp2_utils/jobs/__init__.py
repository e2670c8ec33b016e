"""The jobs behind the commands. Each returns a report."""
