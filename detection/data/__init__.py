"""Datasets, images, resizing and batching."""
