"""Networks that a Darknet cfg describes."""
