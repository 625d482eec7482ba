"""A matrix of runs: its file, its cases and its folder."""
