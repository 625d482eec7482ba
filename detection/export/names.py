"""The names of values in the graphs that we write."""

INPUT, BYTES = "images", "bytes"
LAYER_PREFIX = "layer:"  # of an output that was added to expose a layer
