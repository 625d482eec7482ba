"""The one place where the config tree becomes networks, runtimes and datasets."""
