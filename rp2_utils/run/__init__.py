"""The job loop: workers, ranks, the records of finished work, and progress."""
