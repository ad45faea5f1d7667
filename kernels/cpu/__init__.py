"""Numba kernels for the CPU. They take contiguous float32 tensors whose shapes `crwkv_sr.ops` has checked."""
