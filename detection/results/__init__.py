"""A finished run, its record and its folder, and what follows from runs: comparisons and gates."""
