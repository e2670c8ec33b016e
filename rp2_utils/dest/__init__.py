"""DEST: what a place holds, who may write there, and what a job records and publishes."""
