# Trains the demo model: yolometer train --config demo_training.yaml
system:
  runtime: compile
  threads: 1
  seed: 1  # differs from demo.yaml's seed, so that validation uses different images
  num_workers: 0
model:
  mode: train
  weights: seeded
  image_size: 448
  width_multiple: 0.125
  depth_multiple: 0.2
  anchors:
    p3width: [10, 16, 24]
    p3height: [10, 16, 24]
    p4width: [36, 54, 80]
    p4height: [36, 54, 80]
    p5width: [115, 165, 230]
    p5height: [115, 165, 230]
dataset:
  path: generated
  scenes: 64
training:
  scenes: 2400
  epochs: 18
  micro_batch_size: 8
  image_sizes: [320]
  optimizer: adamw
  initial_lr: 0.006
  final_lr_share: 0.02
  momentum: 0.9
  weight_decay: 0.03
  warmup_epochs: 0.5
  max_gradient_norm: 10
  box_gain: 0.1
  anchor_threshold: 2.5
  translate: 0.3
  scale: 0.4
  hsv: [0.015, 0.2, 0.2]
