"""The kinds of model, each as the components of a detector."""
