"""The weights files of YOLOv4 networks, a module per format."""
