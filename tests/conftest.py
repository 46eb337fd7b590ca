"""Every test verifies the graphs that go into and come out of each pass, and the kernels that are planned."""

import pytest

from fusion._jit.regions import Region
from fusion._jit.tracer import Tracer
from fusion._plan import plan
from fusion._run import dispatch
from fusion.core.verify import Malformed, verify, verify_kernel
from fusion.quant import table_pass

PASSES = [
    (dispatch, "use_tables"),
    (table_pass, "use_pair_tables"),
    (dispatch, "by_position"),
    (dispatch, "in_boxes"),
    (dispatch, "in_one_sweep"),
    (dispatch, "by_turns"),
    (dispatch, "read_back"),
    (dispatch, "borders_only"),
]


@pytest.fixture(autouse=True)
def verified(monkeypatch):
    """What has been found malformed. It fails the test at its end, since the code under test may catch an error."""
    faults = []

    def check(verifier, subject, place):
        try:
            verifier(subject)
        except Malformed as error:
            faults.append(f"{place}: {error}")

    def checking(run):
        def checked(outputs, *args):
            check(verify, outputs, f"before {run.__name__}")
            results = run(outputs, *args)
            check(verify, results, f"after {run.__name__}")
            if [(each.size, each.dtype) for each in results] != [(each.size, each.dtype) for each in outputs]:
                faults.append(f"{run.__name__} turned {outputs} into {results}")
            return results

        return checked

    def check_kernels(kernels, count=plan.check_kernels):
        count(kernels)
        for kernel in kernels:
            check(verify_kernel, kernel, "in a plan")

    for module, name in PASSES:
        monkeypatch.setattr(module, name, checking(getattr(module, name)))
    monkeypatch.setattr(plan, "check_kernels", check_kernels)
    yield faults
    assert not faults, "\n".join(faults[:5])


@pytest.fixture(autouse=True)
def every_region_pays(request, monkeypatch):
    """`jit` would leave the tests' small arrays to NumPy, as it does in a test that is marked `real_costs`."""
    if request.node.get_closest_marker("real_costs") is None:
        monkeypatch.setattr(Region, "gain", lambda *args, **kwargs: 1e9)


@pytest.fixture
def recordings(monkeypatch):
    """The tracer of each attempt to record a region."""
    found, attempt = [], Tracer.attempt
    monkeypatch.setattr(Tracer, "attempt", lambda self, action: found.append(self) or attempt(self, action))
    return found


@pytest.fixture
def opencl(device):
    if device == "cpu":
        pytest.skip("the CPU has no such kernel")
    return device
