"""A job from start to end: its passes, fingerprint, resuming, child processes and ranks."""
