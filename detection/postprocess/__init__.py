"""From raw head maps to boxes: decoding and non-maximum suppression."""
