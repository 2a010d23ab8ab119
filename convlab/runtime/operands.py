"""The order of a call's operands."""

from typing import NamedTuple

from convlab.devices import Array


class ConvOperands(NamedTuple):
    """The arrays of a call, or their specs."""

    x: Array
    w: Array
    dy: Array = None
    bias: Array = None
    residual: Array = None
    out: Array = None
    w_scale: Array = None  #: int8's per-channel scales
    channel_scale: Array = None
    channel_shift: Array = None
    slope: Array = None


#: Hot paths use a plain tuple with these indices, which is faster. It may end after `out` or `w_scale`.
X, W, DY, BIAS, RESIDUAL, OUT, W_SCALE = range(7)
CHANNEL_PARAMETERS = slice(W_SCALE + 1, None)
