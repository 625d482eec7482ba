# YOLOv4-P5 on COCO. `--show-config` prints every key, and docs/config-keys.md explains them.
model:
  default_weights: yolov4-p5.weights
  n_classes: 80
  class_name_path: coco_names.yaml
  image_size: 896
  input_channels: 3
  activation: mish
  normalization: batch

  stem_width: 32
  stage_widths: [64, 128, 256, 512, 1024]
  stage_repeats: [1, 3, 15, 15, 7]
  neck_widths: [128, 256, 512]
  neck_repeats: 3
  width_multiple: 1.0
  depth_multiple: 1.0

  strides: [8, 16, 32]
  anchors:
    p3width: [13, 31, 24, 61]
    p3height: [17, 25, 51, 45]
    p4width: [48, 119, 97, 217]
    p4height: [102, 96, 189, 184]
    p5width: [171, 324, 616, 800]
    p5height: [384, 451, 618, 800]

  recomputation_ckpts:
    - backbone.stem
    - backbone.*.down
    - backbone.*.block
    - backbone.*.block.pairs.*
    - neck.*
    - head

inference:
  resize: letterbox
  obj_threshold: 0.001
  class_conf_threshold: 0.001
  iou_threshold: 0.65

dataset:
  name: coco
