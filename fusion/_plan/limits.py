"""How large one call may be. The checks come before anything is compiled."""

from collections.abc import Collection

from fusion.core.errors import UnsupportedError
from fusion.core.kernel import Kernel

# A kernel takes 0.03 to 1 s to compile, so this is between half a minute and a quarter of an hour.
MOST_KERNELS = 1000


def check_kernels(distinct: Collection[Kernel]) -> None:
    if len(distinct) > MOST_KERNELS:
        raise UnsupportedError(
            f"this call needs more than {MOST_KERNELS:,} different kernels, which would take minutes to compile. "
            "Jit the parts that repeat, rather than the whole."
        )
