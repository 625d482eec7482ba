"""`tune`: a sweep that chooses its own cases, and exports the one that meets a goal best."""
