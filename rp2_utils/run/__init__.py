"""The job loop and its workers."""
