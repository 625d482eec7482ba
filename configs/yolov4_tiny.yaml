# YOLOv4-tiny on COCO. The Darknet cfg defines the network, its anchors and its input size.
model:
  darknet_cfg: yolov4_tiny.cfg
  default_weights: yolov4-tiny.weights
  class_name_path: coco_names.yaml
