"""Each job from start to end, with its fingerprint, resuming, processes and ranks."""
