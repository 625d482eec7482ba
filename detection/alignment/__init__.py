"""Finding where two ways to run one network part ways."""
