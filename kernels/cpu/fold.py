"""The six terms of the Omni-Quad shift as one 7x7 kernel, which in torch takes some thirty tiny calls each step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .runtime.launch import Kernel, Task, inline
from .runtime.simd import Floats

SIZES = (3, 1, 3, 5, 7, 3)  # of the terms: the identity, the four learned kernels and QShift


class _Terms(NamedTuple):
    """Or their gradients."""

    fixed: Floats
    k1: Floats
    k3: Floats
    k5: Floats
    k7: Floats
    weights: Floats


@inline
def _term(terms: _Terms, i: int, C: int) -> Floats:
    return (terms.fixed, terms.k1, terms.k3, terms.k5, terms.k7, terms.fixed + 9 * C)[i]


@Kernel
def _forward(task: Task, terms: _Terms, out: Floats, C: int) -> None:
    for i in range(6):
        term, size, weight = _term(terms, i, C), SIZES[i], terms.weights[i]
        for c in range(C):
            for y in range(size):
                for x in range(size):
                    out[c * 49 + y * 7 + x + (3 - size // 2) * 8] += weight * term[(c * size + y) * size + x]


@Kernel
def _backward(task: Task, terms: _Terms, g: Floats, g_terms: _Terms, C: int) -> None:
    for i in range(6):
        term, g_term, size, total = _term(terms, i, C), _term(g_terms, i, C), SIZES[i], 0.0
        for c in range(C):
            for y in range(size):
                for x in range(size):
                    tap, g_tap = (c * size + y) * size + x, g[c * 49 + y * 7 + x + (3 - size // 2) * 8]
                    g_term[tap] = terms.weights[i] * g_tap
                    total += term[tap] * g_tap
        g_terms.weights[i] = total


def supports(sizes: Mapping[str, int]) -> bool:
    return True


def forward(inputs: Sequence[Tensor], keep: bool) -> list[Tensor]:
    out = torch.zeros_like(inputs[4])
    _forward(1, _Terms(*inputs), out, out.shape[0])
    return [out]


def kept(inputs: Sequence[Tensor]) -> list[Tensor]:
    return []


def backward(inputs: Sequence[Tensor], kept: Sequence[Tensor], gy: Tensor, needed: Sequence[bool]) -> list[Tensor]:
    sizes = [x.numel() for x in inputs]
    joined = gy.new_empty(sum(sizes))
    _backward(1, _Terms(*inputs), gy, _Terms(*joined.split_with_sizes(sizes)), gy.shape[0])
    return [joined]
