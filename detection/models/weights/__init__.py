"""Reading any model's weights file, without running code from it."""
