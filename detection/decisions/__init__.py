"""What follows from runs: comparisons, gates and the leaderboard."""
