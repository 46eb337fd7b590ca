"""The vegetation index (NDVI) of a satellite scene, with gaps where there is no data or there are clouds."""

import numpy as np

import fusion as fx
from examples.command_line import main

NO_DATA = 0
CLOUD_CLASSES = (3, 8, 9, 10)


@fx.jit
def vegetation_index(near_infrared, red, classes):
    """The index, NaN in the gaps; its mean; and the share of the known pixels that is densely green."""
    a, b = near_infrared.astype(np.float32), red.astype(np.float32)
    known = (near_infrared != NO_DATA) & (red != NO_DATA)
    index = np.divide(a - b, a + b, out=np.full_like(a, np.nan), where=known)
    index[np.isin(classes, CLOUD_CLASSES)] = np.nan
    return index, np.nanmean(index), np.sum(index > 0.6) / np.sum(~np.isnan(index))


def make_arguments(rng, size):
    near_infrared, red = (rng.integers(1, top, (size, size), np.uint16) for top in (6000, 2000))
    near_infrared[:, : size // 8] = red[: size // 8] = NO_DATA
    return near_infrared, red, rng.integers(0, 12, (size, size), np.uint8)


if __name__ == "__main__":
    main(vegetation_index, make_arguments, size=2000)
