"""Random programs on pandas, xarray and Dask arrays agree with their undecorated selves."""

import pytest

programs = pytest.importorskip("tests.labelled_programs", exc_type=ImportError)


@pytest.mark.real_costs
def test_random_programs_with_labels(device):
    for seed in range(21 if device == "cpu" else 3):  # OpenCL compiles take far longer
        programs.check(seed, None if device == "cpu" else device)
