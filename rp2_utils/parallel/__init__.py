"""Running a task for each shard, here or on a cluster, and showing progress."""
