"""Moving bytes safely: folders, web servers and buckets, with retries and checks."""
