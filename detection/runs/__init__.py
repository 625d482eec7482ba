"""A finished run: its record, its folder, and the `Run` that holds both."""
