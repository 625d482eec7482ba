# YOLOv4-P7 on COCO. Keys not set here keep their defaults: see docs/config-keys.md.
model:
  default_weights: yolov4-p7.pt
  n_classes: 80
  class_name_path: coco_names.yaml
  image_size: 1536

  stage_widths: [64, 128, 256, 512, 1024, 1024, 1024]
  stage_repeats: [1, 3, 15, 15, 7, 7, 7]
  neck_widths: [128, 256, 512, 512, 512]
  neck_repeats: 3
  width_multiple: 1.25

  strides: [8, 16, 32, 64, 128]
  anchors:
    p3width: [13, 22, 27, 55]
    p3height: [17, 25, 66, 41]
    p4width: [57, 112, 69, 136]
    p4height: [88, 69, 177, 138]
    p5width: [136, 287, 134, 268]
    p5height: [138, 114, 275, 248]
    p6width: [268, 232, 445, 640]
    p6height: [248, 504, 416, 640]
    p7width: [812, 477, 1070, 1408]
    p7height: [393, 808, 908, 1408]

  recomputation_ckpts:
    - backbone.stem
    - backbone.*.down
    - backbone.*.block
    - backbone.*.block.pairs.*
    - neck.*
    - head
