"""Getting bytes from a source, whole: retry, resume and gzip validation."""
