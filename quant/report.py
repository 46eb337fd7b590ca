"""How far a quantized function is from the true one, over every input code."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fusion.core.dtypes import HostArray
from fusion.quant.parameters import QParams


@dataclass(frozen=True, eq=False)
class QuantizationReport:
    """`inputs` are the real values of all input codes, in order; `exact` is the function of them in float64, and
    `codes` its table under the parameters `to`.

    Errors are in real units: divide by `to.scale` for codes. They leave out the inputs whose true value is not finite.
    """

    __module__ = "fusion"
    name: str
    inputs: HostArray
    exact: HostArray
    codes: HostArray
    to: QParams

    @property
    def values(self) -> HostArray:
        """What the table's codes stand for."""
        return (self.codes.astype(np.float32) - self.to.zero_point) * self.to.scale  # type: ignore[no-any-return]

    @property
    def errors(self) -> HostArray:
        """`values - exact`, or NaN where the true value is not finite."""
        return np.where(np.isfinite(self.exact), self.values - self.exact, np.nan)

    @property
    def worst_error(self) -> float:
        return _worst(self.errors)

    @property
    def worst_unsaturated_error(self) -> float:
        return _worst(self.errors[~self._saturates])

    @property
    def rms_error(self) -> float:
        errors = self.errors[np.isfinite(self.exact)]
        return float(np.hypot.reduce(errors, initial=0) / np.sqrt(errors.size)) if errors.size else np.nan

    @property
    def saturated(self) -> float:
        """The share of the input codes whose true value is more than half a step beyond the output's range."""
        return float(self._saturates.mean())

    @property
    def undefined(self) -> float:
        """The share of the input codes whose true value is NaN. They give the lowest code."""
        return float(np.isnan(self.exact).mean())

    @property
    def _saturates(self) -> HostArray:
        limits = np.iinfo(self.to.dtype)
        low, high = (np.array([limits.min - 0.5, limits.max + 0.5]) - self.to.zero_point) * self.to.scale
        return (self.exact < low) | (self.exact > high)  # type: ignore[no-any-return]

    def __str__(self) -> str:
        errors = {
            "worst error": self.worst_error,
            "worst unsaturated": self.worst_unsaturated_error,
            "RMS error": self.rms_error,
        }
        lines = [f"{self.name} on {self.inputs.size:,} codes from {self.inputs[0]:.4g} to {self.inputs[-1]:.4g}"]
        lines += [
            f"  {label:18} {error:.4g} ({error / float(self.to.scale):.4g} codes)" for label, error in errors.items()
        ]
        lines += [f"  {'saturated':18} {self.saturated:.1%}", f"  {'undefined':18} {self.undefined:.1%}"]
        lines.append(f"  {'output codes used':18} {np.unique(self.codes).size:,} of {256**self.codes.itemsize:,}")
        return "\n".join(lines)

    __repr__ = __str__

    def plot(self, axes: Any = None) -> Any:
        """Draw the table against the true curve, on these matplotlib axes or on new ones, and return them."""
        if axes is None:
            try:
                from matplotlib import pyplot
            except ImportError as error:
                raise ImportError("plotting a report needs matplotlib: pip install matplotlib") from error
            axes = pyplot.subplots()[1]
        axes.plot(self.inputs, self.exact, label="true curve")
        axes.step(self.inputs, self.values, where="mid", label="table")
        axes.set(title=self.name, xlabel="input", ylabel="output")
        axes.legend()
        return axes


def _worst(errors: HostArray) -> float:
    return float(np.fmax.reduce(np.abs(errors), initial=np.nan))
