schema: 1
system:
  runtime: auto
  provider: auto
  hint: latency
  instruction_set: auto
  device: auto
  threads: 1
  num_workers: 0
  memory_mb: 0
  seed: 0
  timeout_seconds: 1800.0
model:
  mode: train
  weights: seeded
  source: ''
  family: auto
  default_weights: small.weights
  darknet_cfg: small.cfg
  box_decoding: auto
  n_classes: 2
  class_name_path: ''
  class_names: []
  image_size: 128
  input_channels: 3
  micro_batch_size: 1
  precision: auto
  fuse_batch_norm: true
  recomputation_ckpts: []
  pipeline_splits: []
  overruling_keys: []
preprocess:
  channel_order: auto
  scale: auto
  mean: auto
  std: auto
  padding: auto
  alignment: auto
  filter: auto
  long_side: auto
inference:
  resize: letterbox
  obj_threshold: 0.001
  class_conf_threshold: 0.001
  iou_threshold: 0.65
  pre_nms_topk_k: 0
  nms_max_detections: 300
  plot_output: false
  plot_step: 1
  plot_dir: ''
  plot_threshold: 0.25
dataset:
  path: squares/annotations/instances_val.json
  split: ''
  class_map: []
  skip_bad: false
  voc_origin: auto
  long_labels: auto
  ignore_field: ''
  name: coco
  test:
    annotation: instances_val2017.json
  limit: 1
  scenes: 32
eval:
  metrics: true
  verbose: false
  max_detections: 100
  min_precision: 0.0
  min_recall: 0.0
  backend: hotcoco
int8:
  calibration: ''
  images: 300
  max_loss: 0.0
benchmark:
  warmup: 2
  settle_seconds: 20.0
  iterations: 0
  seconds: 60.0
  accuracy: false
  scenario: none
  rate: 0.0
  latency_bound_ms: 100.0
  streams: 1
report:
  label: ''
  html: false
download:
  weights_url: https://github.com/AlexeyAB/darknet/releases/download
  coco_url: http://images.cocodataset.org
training:
  data: ''
  split: ''
  limit: 0
  scenes: 2000
  class_names: []
  cache_mb: 2048
  epochs: 2
  micro_batch_size: 2
  gradient_accumulation: 1
  image_sizes: []
  optimizer: sgd
  initial_lr: 0.0
  final_lr_share: 0.05
  momentum: 0.937
  weight_decay: 0.0005
  layer_decay: 1.0
  warmup_epochs: 3.0
  warmup_momentum: 0.9
  warmup_bias_lr: 0.1
  max_gradient_norm: 0.0
  average_decay: 0.9999
  frozen: []
  frozen_norms: false
  box_gain: 0.05
  objectness_gain: 1.0
  class_gain: 0.5
  label_smoothing: 0.0
  anchor_threshold: 4.0
  auto_anchors: false
  mosaic: 1.0
  translate: 0.5
  scale: 0.5
  degrees: 0.0
  flip: 0.5
  hsv: [0.015, 0.7, 0.4]
  plain_epochs: 0
  validate_epochs: 1
  save_steps: 500
  keep_epochs: 0
