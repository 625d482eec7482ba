"""Networks that turn images into raw head maps, and what is applied to them from outside."""
