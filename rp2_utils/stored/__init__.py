"""The form of all that the package stores. It reads and writes no file itself."""
