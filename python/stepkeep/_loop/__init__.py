"""A run: `run.py` is the loop, `attempt.py` holds the root, and a job is what gets saved."""
