"""Weights files, a module per format."""
