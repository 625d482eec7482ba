"""Fetching the published weights and COCO. Nothing else in the program uses the network."""
