"""The object detectors of torchvision."""
