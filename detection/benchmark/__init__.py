"""Timed passes over images, and their statistics."""
