"""Ways to execute a network, all behind `protocol.Runtime`."""
