"""The test sets that a user decontaminates against: their files, and the texts in those."""
