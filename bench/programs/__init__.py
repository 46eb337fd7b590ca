"""Whole programs, timed under `fusion.jit` beside their peers.

A file of programs has `PROGRAMS`, which gives for each function a maker of its arguments from a random generator. It
sets `NUMBA` if `numba.njit` takes the same source.
"""

# The files of each kind. Each file is reported apart.
KINDS = {
    "effects": ("effects", "more_effects"),
    "loops": ("loops", "more_loops"),
    "library": ("library",),
    "grids": ("grids",),
    "products": ("products",),
}

# Whom a kind's lead is over.
RIVALS = dict.fromkeys(KINDS, ("numpy",)) | {"loops": ("numpy", "numba"), "grids": ("numpy", "numba", "jax", "torch")}

# The programs that are raced beside both Numba and JAX, and what each is.
HEADLINE = {
    "conjugate_gradient": "Conjugate gradients",
    "stateful_field": "Electromagnetic waves, as a class",
    "implied_volatility": "Implied volatility, with `scipy.stats`",
    "train": "Training a perceptron",
    "tridiagonal": "A tridiagonal solver, in loops",
    "julia": "A Julia set, with masks",
    "particles_in_cells": "Particles in cells",
    "k_means": "k-means",
    "lattice_flow": "Lattice Boltzmann flow",
    "limited_diffusion": "Diffusion with limited fluxes",
}

# The programs in `in_numba.py`, `in_jax.py` and `in_torch.py`. A port returns the program's results, and then the
# arguments that the program changes.
PORTED = {
    "numba": tuple(name for name in HEADLINE if name != "tridiagonal"),
    "jax": (*HEADLINE, "sea_water", "radiance"),
    "torch": ("radiance",),
}
