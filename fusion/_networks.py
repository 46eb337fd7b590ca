"""The public names for matrix products, convolutions, pooling and resizing."""
