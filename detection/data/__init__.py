"""Datasets, images and videos."""
