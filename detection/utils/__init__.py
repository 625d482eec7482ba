"""Files, processes, the machine and messages. Nothing here knows of detectors."""
