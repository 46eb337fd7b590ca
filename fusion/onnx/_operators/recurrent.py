"""Recurrent layers. Python takes the steps, and each is a replay of one region."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from fusion._operator import ReplayedOperator
from fusion._ops.activations import relu, sigmoid
from fusion.core.errors import UnsupportedError
from fusion.onnx._registry import Tensor, Trait, operator

Direction = Literal["forward", "reverse", "bidirectional"]
_ACTIVATIONS: dict[str, Callable[..., Any]] = {"sigmoid": sigmoid, "tanh": np.tanh, "relu": relu}


def _plain(gates: Any, state: Any, r: Any, extra: Any, f: Any) -> tuple[Any, ...]:
    return (f[0](gates + state[0] @ r.T),)


def _gated(gates: Any, state: Any, r: Any, bias: Any, f: Any) -> tuple[Any, ...]:
    """With a `bias`, the state is multiplied before the reset."""
    (h,), size = state, r.shape[1]
    update, reset = np.split(f[0](gates[:, : 2 * size] + h @ r[: 2 * size].T), 2, 1)
    past = (reset * h) @ r[2 * size :].T if bias is None else reset * (h @ r[2 * size :].T + bias)
    return ((1 - update) * f[1](gates[:, 2 * size :] + past) + update * h,)


def _long_short(gates: Any, state: Any, r: Any, peepholes: Any, f: Any) -> tuple[Any, ...]:
    h, c = state
    entry, output, forget, new = np.split(gates + h @ r.T, 4, 1)
    looks = (None,) * 3 if peepholes is None else np.split(peepholes, 3)

    def gate(value: Any, look: Any, cell: Any) -> Any:
        return f[0](value if look is None else value + look * cell)

    c = gate(forget, looks[2], c) * c + gate(entry, looks[0], c) * f[1](new)
    return gate(output, looks[1], c) * f[2](c), c


_CELLS = {"RNN": _plain, "GRU": _gated, "LSTM": _long_short}


@ReplayedOperator
def _step(cell: Any, t: int, gates: Any, outputs: Any, lengths: Any, r: Any, extra: Any, *state: Any) -> Any:
    """Writes the output, and gives the next state."""
    kind, names, clip = cell

    def clipped(function: Any) -> Any:
        return lambda x: function(np.clip(x, -clip, clip))

    functions = [
        _ACTIVATIONS[name] if clip is None or n == 2 else clipped(_ACTIVATIONS[name]) for n, name in enumerate(names)
    ]
    following = _CELLS[kind](gates[t], state, r, extra, functions)
    if lengths is None:
        outputs[t] = following[0]
        return following
    is_within = lengths[:, None] > t
    outputs[t] = np.where(is_within, following[0], 0)
    return tuple(np.where(is_within, *each) for each in zip(following, state, strict=True))


@ReplayedOperator
def _begun(x: Any, w: Any, bias: Any, r: Any) -> Any:
    """Room for the outputs, a blank state, and for each way what the inputs add to the gates."""
    (length, batch, _), (ways, _, size) = x.shape, r.shape
    gates = [x @ w[way].T if bias is None else x @ w[way].T + bias[way] for way in range(ways)]
    blank = np.zeros_like(x, shape=(batch, size))
    return np.zeros_like(x, shape=(length, ways, batch, size), order="C"), blank, *gates


def _layer(kind: str, inputs: Any, extras: Any, names: list[str], how: dict[str, Any]) -> list[Any]:
    """`inputs` are the operator's first five, and then its first states."""
    x, w, r, bias, lengths, *firsts = inputs
    names = [name.lower() for name in how["activations"] or names * len(w)]
    if unknown := set(names) - set(_ACTIVATIONS):
        raise UnsupportedError(f"{kind} with the activation {min(unknown)} is not supported")
    if how["layout"]:
        x, *firsts = (each if each is None else each.swapaxes(0, 1) for each in (x, *firsts))
    whole, blank, *all_gates = _begun(x, w, bias, r)
    lasts, each_way = [], len(names) // len(w)
    for way, gates in enumerate(all_gates):
        state = [blank if each is None else each[way] for each in firsts]
        cell, outputs = (kind, tuple(names[way * each_way :][:each_way]), how["clip"]), whole[:, way]
        weights, extra = r[way], None if extras is None else extras[way]
        for t in range(len(x))[:: -1 if way or how["direction"] == "reverse" else 1]:
            state = _step(cell, t, gates, outputs, lengths, weights, extra, *state)
        lasts.append(state if lengths is None else [np.where(lengths[:, None] > 0, each, 0) for each in state])
    states = [np.stack(each, how["layout"]) for each in zip(*lasts, strict=True)]
    return [whole.transpose(2, 0, 1, 3) if how["layout"] else whole, *states]


def _summed(bias: Any) -> Any:
    return None if bias is None else np.add(*np.split(bias, 2, 1))


@operator(Trait.APART)
def RNN(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor = None,
    lengths: Tensor = None,
    h: Tensor = None,
    *,
    activations: list[str] | None = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    layout: Literal[0, 1] = 0,
) -> Any:
    how = {"activations": activations and activations[: len(w)], "clip": clip, "direction": direction, "layout": layout}
    return _layer("RNN", (x, w, r, _summed(bias), lengths, h), None, ["tanh"], how)


@operator(Trait.APART)
def GRU(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor = None,
    lengths: Tensor = None,
    h: Tensor = None,
    *,
    activations: list[str] | None = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    layout: Literal[0, 1] = 0,
    linear_before_reset: int = 0,
) -> Any:
    how, size = {"activations": activations, "clip": clip, "direction": direction, "layout": layout}, r.shape[2]
    early, late = _summed(bias), None
    if linear_before_reset:
        late = np.zeros_like(r[:, 0]) if bias is None else bias[:, 5 * size :]
        early = None if bias is None else np.concatenate([early[:, : 2 * size], bias[:, 2 * size : 3 * size]], 1)
    return _layer("GRU", (x, w, r, early, lengths, h), late, ["sigmoid", "tanh"], how)


@operator(Trait.APART)
def LSTM(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor = None,
    lengths: Tensor = None,
    h: Tensor = None,
    c: Tensor = None,
    peepholes: Tensor = None,
    *,
    activations: list[str] | None = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    input_forget: Literal[0] = 0,
    layout: Literal[0, 1] = 0,
) -> Any:
    how = {"activations": activations, "clip": clip, "direction": direction, "layout": layout}
    return _layer("LSTM", (x, w, r, _summed(bias), lengths, h, c), peepholes, ["sigmoid", "tanh", "tanh"], how)
