# YOLOv4-CSP on COCO. Keys not set here keep their defaults: see docs/config-keys.md.
model:
  default_weights: yolov4-csp.weights
  n_classes: 80
  class_name_path: coco_names.yaml
  image_size: 640

  plain_first_stage: true
  stage_widths: [64, 128, 256, 512, 1024]
  stage_repeats: [1, 2, 8, 8, 4]
  neck_widths: [128, 256, 512]
  neck_repeats: 2
  width_multiple: 1.0

  strides: [8, 16, 32]
  anchors:
    p3width: [12, 19, 40]
    p3height: [16, 36, 28]
    p4width: [36, 76, 72]
    p4height: [75, 55, 146]
    p5width: [142, 192, 459]
    p5height: [110, 243, 401]

  recomputation_ckpts:
    - backbone.stem
    - backbone.*.down
    - backbone.*.block
    - backbone.*.block.pairs.*
    - neck.*
    - head
