"""bfloat16 in NumPy arrays without ml_dtypes, whose import would delay a first call.

A bfloat16 is the high half of a float32, so it is held as a uint16. Every other dtype is NumPy's own.
"""

from typing import Any

import numpy as np
import numpy.typing as npt

_BFLOAT16_EXPONENT = 0x7F80


def encode(values: npt.ArrayLike, dtype: str) -> npt.NDArray[Any]:
    """`values`, converted to `dtype`. A bfloat16 is rounded toward zero.

    >>> decode(encode([1.5, -np.inf, 259], "bfloat16")).tolist()
    [1.5, -inf, 258.0]
    """
    if dtype != "bfloat16":
        return np.asarray(values, dtype)
    return np.asarray(np.asarray(values, np.float32).view(np.uint32) >> 16, np.uint16)


def decode(array: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """The values of an encoded array: bfloat16 becomes float32."""
    return np.left_shift(array, 16, dtype=np.uint32).view(np.float32) if array.dtype == np.uint16 else array


def find_nonfinite(array: npt.NDArray[Any]) -> npt.NDArray[np.bool_]:
    """The mask of the NaNs and infinities in an encoded array."""
    if array.dtype == np.uint16:
        return np.equal(array & _BFLOAT16_EXPONENT, _BFLOAT16_EXPONENT)
    return ~np.isfinite(array)
