"""Quantized data, and the pass that turns work on small domains into tables."""
