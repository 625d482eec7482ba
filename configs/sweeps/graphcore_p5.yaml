# Measures YOLOv4-P5 at the input sizes and batch sizes that Graphcore's application used.
config: yolov4_p5.yaml
cases:
  - {model.image_size: 896, model.micro_batch_size: 1}
  - {model.image_size: 640, model.micro_batch_size: 2}
  - {model.image_size: 512, model.micro_batch_size: 2}
  - {model.image_size: 416, model.micro_batch_size: 2}
  - {model.image_size: 416, model.micro_batch_size: 4}
settings:
  benchmark.seconds: 30
