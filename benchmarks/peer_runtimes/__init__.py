"""Converting a network for other runtimes, and running each of them in a process of its own."""
