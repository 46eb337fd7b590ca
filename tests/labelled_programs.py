"""Random programs on pandas, xarray and Dask arrays, beside their undecorated selves.

python -m tests.labelled_programs FIRST_SEED END_SEED [DEVICE]
"""

import contextlib
import random
import sys
import types
import warnings
from unittest import mock

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

import fusion as fx
from tests.sources import run_source

KINDS = ("pandas", "xarray", "pandas", "xarray", "frames", "dask", "lazy xarray")
DTYPES = ["float64"] * 8 + ["float32", "int64", "int64", "int32", "uint8", "bool", "complex128"]
NUMBERS = ["2", "0.5", "-1.25", "0", "k", "t", "np.float64(1.5)", "np.float32(0.25)", "np.int64(3)", "True", "np.nan"]
LABELLED = ["{}.where({c})", "{}.where({c}, {n})", "{}.where({c}, other={})", "{}.fillna({n})", "({} - {}.mean())"]
LABELLED += ["({} * {}.max())", "({} / {}.sum())", "({} + {}.std())", "{}.isnull()", "({} * w)", "(w - {})"]
COMMON = [
    *["({} + {})", "({} - {})", "({} * {})", "({} / {})", "({} * {n})", "({n} - {})", "({} + {n})", "({} / {n})"] * 3,
    *["({} // {})", "({} % {n})", "({} ** 2)", "(-{})", "abs({})", "np.sqrt(abs({}))", "np.maximum({}, {})", "{c}"],
    *["np.clip({}, -1, t)", "{}.clip(0, 2)", "{}.astype('float32')", "{}.astype(float)", "np.where({c}, {}, {n})"],
    *["np.minimum({}, {n})", "fx.relu({})", "helper({}, {})", "sum([{}, {}])", "{}.astype(int)", "np.sign({})"],
    *["({} * len({}))", "({} / {}.shape[0])", "({} * 4).round()", "(+{})", "{}.copy()", "({} * {c})"],
]
OF_PANDAS = ["{}.shift(1)", "{}.shift(-k)", "{}.diff()", "{}.mask({c}, {n})", "{}.clip(upper=t)", "{}.abs()"]
OF_PANDAS += ["{}.cumsum()", "({} + {}.to_numpy())", "({}.values * {})", "{}.div({})", "{}.pct_change()"]
OF_XARRAY = ["{}.shift(t=1)", "{}.mean('t')", "{}.T", "{}.isel(t=0)", "xr.where({c}, {}, {n})", "{}.clip(max=t)"]
OF_XARRAY += ["({} * {}.x)", "{}.sum(['t', 'x'], skipna=False)", "{}.min('x', keep_attrs=True)", "({} - {}['area'])"]
FORMS = {
    "pandas": COMMON + LABELLED + OF_PANDAS + ["{}.between(0, t)", "{}.rename('r')", "{}.iloc[::-1]"],
    "frames": COMMON + LABELLED + OF_PANDAS + ["{}.sub({}.mean(axis=1), axis=0)", "{}.mul({}['p'], axis='index')"],
    "xarray": COMMON + LABELLED + OF_XARRAY + ["({}.values * {})"],
    "lazy xarray": COMMON + LABELLED + OF_XARRAY,
    "dask": [*COMMON, "({} - {}.mean(0))", "({} * w)", "da.where({c}, {}, {n})", "da.sqrt(abs({}))", "{}[::-1]"],
}
CONDITIONS = ["({} > {})", "({} <= {n})", "(({} > 0) & ({} < 2))", "(~({} == {}))", "np.isnan({})"]
PRELUDE = """
import dask.array as da, numpy as np, xarray as xr
import fusion as fx

def helper(x, y):
    return x * 0.5 - y

"""


def program(seed):
    rng, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    names = ["a", "b", "a", "b", "c", "model.x", "G", "table['p']", "table['q']"]
    names += ["table.p"] * (kind in ("pandas", "xarray", "lazy xarray"))

    def filled(form, depth):
        text = form.replace("{n}", rng.choice(NUMBERS))
        text = text.replace("{c}", filled(rng.choice(CONDITIONS), 0)) if "{c}" in text else text
        return text.format(*(expression(depth - 1) for _ in range(text.count("{}"))))

    def expression(depth):
        return rng.choice(names) if depth <= 0 or rng.random() < 0.15 else filled(rng.choice(FORMS[kind]), depth)

    lines, own = [], ["a"]
    for n in range(rng.randint(2, 5)):
        choice, value = rng.random(), expression(rng.randint(1, 2))
        if choice < 0.55:
            lines.append(f"v{n} = {value}")
            own.append(f"v{n}")
            names += [f"v{n}"] * 3
        elif choice < 0.7:
            lines.append(f"{rng.choice(own)} {rng.choice('+-*/')}= {value}")
        elif choice < 0.82:
            lines.append(f"table[{rng.choice('pqr')!r}] = {value}")
        elif choice < 0.9:
            lines.append(f"model.x = {value}")
        else:
            lines.append(rng.choice(["w *= 2", f"for _ in range(2): a = a + {value}", f"model.log.append({value})"]))
    results = ", ".join([expression(2), *own[1:][-2:], rng.choice(names)])
    body = "".join(f"    {line}\n" for line in [*lines, f"return {results}"])
    return f"def program(a, b, c, table, model, w, k, t):\n{body}"


def world(seed, call):
    """The arguments and the global. Their dtypes belong to the seed; names, labels and sizes change with the call."""
    fixed, rng = random.Random(seed), np.random.default_rng([seed, call])
    kind, rows = KINDS[seed % len(KINDS)], 5 + call * (seed % 3)
    labels = [np.arange(rows) * 2 + call, pd.date_range("2020", periods=rows), pd.RangeIndex(rows)][seed % 3]

    def values(*shape):
        dtype = np.dtype(fixed.choice(DTYPES) if seed % 2 else "float64")
        made = np.round(rng.normal(1, 2, shape) * 64) / 64
        if dtype.kind in "fc":
            made[rng.random(shape) < 0.1] = rng.choice([np.nan, np.nan, 0, np.inf])
        return np.abs(made).astype(dtype) if dtype.kind == "u" else made.astype(dtype)

    def array():
        name, attrs = rng.choice([None, "u", "u", "v"]), [{}, {"unit": "m"}, {"unit": "s", "span": [0, call]}]
        index, attrs = pd.Index(labels, name="t"), attrs[rng.integers(3)]
        index = index[::-1] if rng.random() < 0.04 else index
        if kind == "dask":
            return da.from_array(values(*fixed.choice([(rows, 3)] * 3 + [(3,), (rows, 1)])), fixed.choice([2, 3, -1]))
        if kind in ("pandas", "frames"):
            made = pd.Series(values(rows), index, name=name)
            made = made if kind == "pandas" else pd.DataFrame(values(rows, 3), index, list("pqr"))
            made.attrs = attrs
            return made
        coords = {"t": index, "x": ("x", [1.0, 2, 4], {"n": call}), "area": ("x", [3, 2, 1]), "z": rng.random() < 0.05}
        made = xr.DataArray(values(rows, 3), coords, ("t", "x"), name, attrs)
        made = fixed.choice([made] * 4 + [made.T, made.drop_vars("area"), made.isel(t=0, drop=True)])
        return made.chunk(x=2) if kind == "lazy xarray" and fixed.random() < 0.8 else made

    table = {"p": array(), "q": array()}
    if kind == "pandas":
        table = pd.DataFrame(table).assign(text="s")
    elif "xarray" in kind:
        table = xr.Dataset({key: each.drop_vars("z") for key, each in table.items()})
    model, w = types.SimpleNamespace(x=array(), log=[]), values(rows if kind == "pandas" else 3)
    return (array(), array(), array(), table, model, w, 1 + call % 2, 1.5 + call), array()


def assert_same(got, expected):
    assert type(got) is type(expected) or (isinstance(got, float) and got != got and expected != expected)
    if isinstance(expected, types.SimpleNamespace | dict | xr.Dataset):
        got, expected = (vars(x) if type(x) is types.SimpleNamespace else dict(x) for x in (got, expected))
        assert_same(list(got.items()), list(expected.items()))
    elif isinstance(expected, tuple | list):
        assert len(got) == len(expected)
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, pd.Series | pd.DataFrame):
        check = pd.testing.assert_series_equal if expected.ndim == 1 else pd.testing.assert_frame_equal
        check(got, expected, check_index_type=True, rtol=1e-5, atol=1e-5)
        assert (got.attrs, got.flags) == (expected.attrs, expected.flags)
    elif isinstance(expected, xr.DataArray):
        assert_same(got.data, expected.data)
        xr.testing.assert_identical(*(each.copy(data=np.zeros(each.shape)) for each in (got, expected)))
        assert (list(got.coords), set(got.xindexes)) == (list(expected.coords), set(expected.xindexes))
    elif isinstance(expected, da.Array):
        assert (got.chunks, got.dtype) == (expected.chunks, expected.dtype)
        assert_same(*(np.asarray(each.compute(scheduler="sync")) for each in (got, expected)))
    elif isinstance(expected, np.ndarray | np.generic) and expected.dtype.kind in "fc":
        np.testing.assert_allclose(got, expected, 1e-5 if expected.itemsize > 2 else 1e-2, 1e-5, strict=True)
    else:
        np.testing.assert_array_equal(got, expected, strict=True)


def observe(function, namespace, seed, call):
    arguments, namespace["G"] = world(seed, call)
    try:
        outcome = function(*arguments)
    except Exception as error:
        return type(error).__name__, str(error), arguments
    everything = [*outcome, *arguments[:3]]
    return outcome, arguments, [x is y for x in everything for y in everything if np.ndim(x)]


def check(seed, device=None):
    """Most programs are made to believe that their arrays are large, so that every region is compiled."""
    plain, ours = (run_source(PRELUDE + program(seed), {"__name__": "program"}, seed % 16 != 15) for _ in range(2))
    jitted = fx.jit(ours["program"], device=device)
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(mock.patch("fusion._jit.costs.NUMPY_ELEMENT", 1e5 if seed % 5 else 0.3))
        for module in ("residence", "recorder"):
            stack.enter_context(mock.patch(f"fusion._jit.{module}.MOST_ON_HOST", 1))
        for call in (0, 0, 1, 2):
            got, expected = observe(jitted, ours, seed, call), observe(plain["program"], plain, seed, call)
            try:
                assert_same(got, expected)
            except AssertionError as error:
                shown = got[:2] if type(got[0]) is str else ""
                raise AssertionError(f"seed {seed}, call {call}:\n{program(seed)}\n{shown}{error}") from error


if __name__ == "__main__":
    failures = 0
    for number in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            check(number, *sys.argv[3:])
        except AssertionError as failure:
            failures += 1
            print(failure, flush=True)
    print(f"{failures} failed; {fx.stats()}")
    sys.exit(failures > 0)
