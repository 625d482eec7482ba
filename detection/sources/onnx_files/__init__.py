"""ONNX files of any known family, as detectors."""
