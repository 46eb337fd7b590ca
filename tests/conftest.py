"""`jit` would leave the tests' small arrays to NumPy. So every region pays, unless a test is marked `real_costs`."""

import pytest

from fusion._jit.regions import Region
from fusion._jit.tracer import Tracer


@pytest.fixture(autouse=True)
def every_region_pays(request, monkeypatch):
    if request.node.get_closest_marker("real_costs") is None:
        monkeypatch.setattr(Region, "gain", lambda *args, **kwargs: 1e9)


@pytest.fixture
def recordings(monkeypatch):
    """The tracer of each attempt to record a region."""
    found, attempt = [], Tracer.attempt
    monkeypatch.setattr(Tracer, "attempt", lambda self, action: found.append(self) or attempt(self, action))
    return found
