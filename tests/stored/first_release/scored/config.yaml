schema: 1
system:
  seed: 0
inference:
  plot_threshold: 0.25
dataset:
  path: squares/annotations/instances_val.json
  split: ''
  class_map: []
  skip_bad: false
  voc_origin: auto
  name: coco
  test:
    annotation: instances_val2017.json
  limit: 0
  scenes: 32
eval:
  metrics: true
  verbose: false
  max_detections: 100
  backend: hotcoco
report:
  html: false
