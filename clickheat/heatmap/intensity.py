"""Quantization of raw cell values to intensities on a logarithmic scale."""

import numpy as np
from numpy import float32, int32

from clickheat.core.kernels import compile_kernel

MAX_INTENSITY = 50

# The IEEE 754 layout of a float32.
MANTISSA_BITS = 23
MANTISSA_MASK = 0x7FFFFF
EXPONENT_MASK = 0xFF
EXPONENT_BIAS = 127
MAGNITUDE_MASK = 0x7FFFFFFF


@compile_kernel(fastmath=True, inline="always")
def _approximate_log2(bits: int) -> float32:
    """Return log2 of the magnitude of the float32 with these `bits`, with an absolute error below 3e-5.

    The result is the exponent plus a polynomial in the mantissa. Unlike `np.log2`, this compiles to SIMD instructions:
    rendering a GA4 moment takes 6.4 µs on one core, against 24 µs with `np.log2`. Replacing it would also change one
    or more intensities in 3% of those heatmaps, and thus the scores of stored runs.
    """
    exponent = float32(int32(((bits >> MANTISSA_BITS) & EXPONENT_MASK) - EXPONENT_BIAS))
    mantissa = float32(int32(bits & MANTISSA_MASK)) * float32(2.0**-MANTISSA_BITS)
    polynomial = float32(-0.1944083) + mantissa * float32(0.045879)
    polynomial = float32(0.4154112) + mantissa * polynomial
    polynomial = float32(-0.7086789) + mantissa * polynomial
    polynomial = float32(1.4418255) + mantissa * polynomial
    return exponent + mantissa * polynomial


@compile_kernel(fastmath=True)
def quantize_log_scale(raw_values: np.ndarray, log_min: np.ndarray, slope: np.ndarray, out: np.ndarray) -> None:
    """Write the intensities of `raw_values`, a float32 array with one heatmap per moment, into `out`.

    An empty cell gets 0. Any other gets 1 + slope * (log2 |value| - log_min), rounded and clipped to the range from 1
    to MAX_INTENSITY. `log_min` and `slope` have one entry per cell of a flattened heatmap.
    """
    max_level = float32(MAX_INTENSITY - 1)
    for moment_index in range(len(raw_values)):
        cell_bits = raw_values[moment_index].reshape(-1).view(int32)
        intensities = out[moment_index].reshape(-1)
        for cell_index in range(len(cell_bits)):
            bits = cell_bits[cell_index]
            level = (_approximate_log2(bits) - log_min[cell_index]) * slope[cell_index]
            level = level if level > 0 else float32(0)
            level = level if level < max_level else max_level
            intensity = int32(level + float32(1.5))  # adds 1, and rounds to the nearest integer
            intensities[cell_index] = intensity if bits & MAGNITUDE_MASK else int32(0)
