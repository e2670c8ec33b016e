"""The `rp2` command, with one file for each subcommand."""
