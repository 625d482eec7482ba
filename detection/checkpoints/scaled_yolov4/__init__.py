"""Checkpoints of the Scaled-YOLOv4 program: their layers, their architecture, their tensors."""
