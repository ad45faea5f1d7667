"""Numba kernels: a module for each operator, under the contract of `crwkv_sr.ops.registered.Kernels`."""
