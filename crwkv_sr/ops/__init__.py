"""The WKV operators, on Triton, Numba or plain torch."""

from .backends import available_backends, plain, unfused
from .bi_wkv import bi_wkv
from .wkv6 import wkv6

__all__ = ["available_backends", "bi_wkv", "plain", "unfused", "wkv6"]
