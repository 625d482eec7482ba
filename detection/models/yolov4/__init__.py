"""The YOLOv4 family: its networks, its checkpoints, and what is applied to them from outside."""
