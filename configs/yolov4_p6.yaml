# YOLOv4-P6 on COCO. Keys not set here keep their defaults: see docs/config-keys.md.
model:
  default_weights: yolov4-p6.weights
  n_classes: 80
  class_name_path: coco_names.yaml
  image_size: 1280

  stage_widths: [64, 128, 256, 512, 1024, 1024]
  stage_repeats: [1, 3, 15, 15, 7, 7]
  neck_widths: [128, 256, 512, 512]
  neck_repeats: 3
  width_multiple: 1.0

  strides: [8, 16, 32, 64]
  anchors:
    p3width: [13, 31, 24, 61]
    p3height: [17, 25, 51, 45]
    p4width: [61, 48, 119, 97]
    p4height: [45, 102, 96, 189]
    p5width: [97, 217, 171, 324]
    p5height: [189, 184, 384, 451]
    p6width: [324, 545, 616, 1024]
    p6height: [451, 357, 618, 1024]

  recomputation_ckpts:
    - backbone.stem
    - backbone.*.down
    - backbone.*.block
    - backbone.*.block.pairs.*
    - neck.*
    - head
