"""What happens around a network: preprocessing, decoding and NMS."""
