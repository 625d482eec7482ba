"""Training: its data, augmentation, loss, optimiser and loop."""
