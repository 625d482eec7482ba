"""Finding where two ways to run one network begin to differ."""
