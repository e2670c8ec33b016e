"""The job loop, with its workers, its records of finished work, and its output files."""
