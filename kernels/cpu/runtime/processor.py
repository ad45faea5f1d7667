"""What the processor that Numba compiles for can do."""

from numba.core import codegen, config

_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES

AVX512 = "+avx512f" in _FEATURES
# A matrix product keeps ROWS x COLUMNS vectors in registers: 24 of AVX-512's 32, or half of AVX2's or NEON's.
ROWS, COLUMNS = (8, 3) if AVX512 else (4, 1)
# AMD's processors, which alone have SSE4a, multiply pairs of bfloat16 at the rate of single floats. Intel's do not.
FAST_BFLOAT16 = "+avx512bf16" in _FEATURES and "+sse4a" in _FEATURES
