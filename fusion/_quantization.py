"""The public names for quantized data."""
