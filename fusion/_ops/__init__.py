"""The operators: NumPy's functions and ours, written over the primitives. Importing this registers them."""

from fusion._ops import creation, elementwise, indexing, joining, reductions, selecting, views

__all__ = ["creation", "elementwise", "indexing", "joining", "reductions", "selecting", "views"]
