"""Runs ONNX models as fused kernels. Loading one needs the `onnx` package: pip install "fusion-jit[onnx]"."""

from fusion.onnx._session import InferenceSession, NodeArg

__all__ = ["InferenceSession", "NodeArg"]
