"""The CPU back end: explicit SIMD kernels compiled by Numba, and the threads that run them."""
