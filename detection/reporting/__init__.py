"""What a run leaves behind: its folder, its summary and its pictures."""
