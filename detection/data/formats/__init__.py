"""Dataset formats, a module each, and telling which of them a path holds."""
