"""Whole programs, timed under `fusion.jit` beside their peers.

A file of programs has `PROGRAMS`, which gives for each function a maker of its arguments from a random generator. It
sets `NUMBA` if `numba.njit` takes the same source.
"""

# The files of each kind. Each file is reported apart.
KINDS = {
    "effects": ("effects", "more_effects"),
    "loops": ("loops", "more_loops"),
    "library": ("library",),
    "products": ("products",),
}
