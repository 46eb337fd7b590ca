"""Programs under `torch.compile`, on the CPU."""

from functools import partial

import torch

from bench.programs import grids

upload = torch.from_numpy


def wait(result):
    return result


radiance = torch.compile(partial(grids.radiance, xp=torch), dynamic=False, fullgraph=True)
