"""Where, and in what environment, a benchmark's process starts."""

import os
from pathlib import Path

ROOT = Path(__file__).parent.parent
# These hold NumPy's BLAS to an old kernel, and make every import compile its source.
SLOWING = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE")


def environment(**added):
    kept = {name: value for name, value in os.environ.items() if name not in SLOWING}
    return kept | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | added  # JAX would take three quarters of a GPU
