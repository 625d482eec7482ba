"""COCO metrics, and the matching of classes to categories that they rest on."""
