"""The object detectors of Hugging Face's transformers."""
