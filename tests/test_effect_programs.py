"""Random programs with effects agree with their undecorated selves, in results and in every object that they touch."""

import pytest

from tests.effect_programs import check


@pytest.mark.real_costs
@pytest.mark.parametrize("share", range(4))
def test_random_programs_with_effects(device, share):
    count = 20 if device == "cpu" else 4  # OpenCL compiles take far longer
    for seed in range(share * count, (share + 1) * count):
        check(seed, None if device == "cpu" and seed % 2 else device)
