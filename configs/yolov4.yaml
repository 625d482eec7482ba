# YOLOv4 on COCO. The Darknet cfg defines the network, its anchors and its input size.
model:
  darknet_cfg: yolov4.cfg
  default_weights: yolov4.weights
  class_name_path: coco_names.yaml
