"""Ultralytics checkpoints, YOLOv5 to YOLO26, as ONNX graphs, without that package or torch."""
