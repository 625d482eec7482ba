"""Networks described by a Darknet cfg: its syntax, its layers, and the network they make."""
