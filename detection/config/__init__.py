"""Config keys, config files and the order in which settings are merged."""
