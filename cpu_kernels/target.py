"""The processor that kernels are compiled for."""

import importlib
import os
from dataclasses import dataclass

import llvmlite.binding as llvm

from fusion.core.first_use import once

# Each x86 feature that code generation asks about, and the one that it builds on. Those built on come later.
_BUILDS_ON = {
    "avx512vbmi": "avx512bw",
    "avx512vnni": "avx512f",
    "avx512bw": "avx512f",
    "avx512dq": "avx512f",
    "avx512vl": "avx512f",
    "avx512f": "avx2",
    "avx2": "avx",
    "fma": "avx",
    "f16c": "avx",
    "avx": "sse4.2",
    "sse4.2": "sse4.1",
    "sse4.1": "ssse3",
}


@dataclass(frozen=True, slots=True)
class Target:
    """Names are LLVM's. `disabled` are features to do without even if `cpu` has them, as in a virtual machine."""

    triple: str
    cpu: str
    features: frozenset[str]
    disabled: frozenset[str] = frozenset()

    def has(self, feature: str) -> bool:
        """Whether instructions of this feature may be used."""
        return feature in self.features

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def vector_bytes(self) -> int:
        """The width of a vector register."""
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @property
    def feature_string(self) -> str:
        """The features as LLVM takes them."""
        flags = [f"+{name}" for name in sorted(self.features)] + [f"-{name}" for name in sorted(self.disabled)]
        return ",".join(flags)


def parse_target(triple: str, cpu: str, feature_string: str) -> Target:
    """The target with features such as "+avx2,-fma", and with all that they imply."""
    flags = [flag.strip() for flag in feature_string.split(",")]
    enabled = {flag[1:] for flag in flags if flag.startswith("+")}
    disabled = {flag[1:] for flag in flags if flag.startswith("-")}
    for feature, base in _BUILDS_ON.items():
        if feature in enabled:
            enabled.add(base)
    for feature, base in reversed(_BUILDS_ON.items()):
        if base in disabled:
            disabled.add(feature)
    return Target(triple, cpu, frozenset(enabled - disabled), frozenset(disabled))


@once
def host_target() -> Target:
    """This machine, unless NUMBA_CPU_NAME, NUMBA_CPU_FEATURES or NUMBA_ENABLE_AVX say otherwise."""
    cpu = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    features = os.environ.get("NUMBA_CPU_FEATURES")
    if features is None:
        features = "" if os.environ.get("NUMBA_CPU_NAME", "").lower() == "generic" else _host_features()
    return parse_target(llvm.get_process_triple(), cpu, features)


def _host_features() -> str:
    try:
        features: str = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot ask on every system
        features = ""
    if os.environ.get("NUMBA_ENABLE_AVX") == "0":
        features = features.replace("+avx", "-avx")
    # LLVM does not list Arm's dot products, and NumPy does.
    has_dot_products = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__.get("ASIMDDP")
    return f"{features},+dotprod" if has_dot_products else features
