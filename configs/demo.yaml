# The demo: evaluates a narrow YOLOv4-P5 on generated scenes (synthetic images of shapes) that were
# not in its training set. It needs no download, and its AP says nothing about COCO.
# demo_training.yaml trains the model.
system:
  num_workers: 0  # a data loader thread would compete with the network for CPU cores
model:
  weights: ../weights/demo.safetensors
inference:
  plot_output: true
  plot_step: 25
dataset:
  path: generated
  scenes: 200
