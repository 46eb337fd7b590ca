"""The operators: NumPy's functions and ours, written over the primitives. Importing this registers them."""

from fusion._ops import creation, elementwise, formulas, indexing, joining, matrices, reductions, selecting, views

__all__ = ["creation", "elementwise", "formulas", "indexing", "joining", "matrices", "reductions", "selecting", "views"]
