"""The epilogue's channel parameters, and the constraints on them. `Problem` gives the epilogue's formula."""

from collections.abc import Callable
from typing import Any, NamedTuple

from convlab.geometry.errors import ConvError
from convlab.geometry.sizes import Shape

CHANNEL_PARAMETER_NAMES = "channel_scale", "channel_shift", "slope"


class ChannelParameters(NamedTuple):
    """Arrays or specs of shape (K,), or (N, K) for one value per sample and channel. None if absent."""

    scale: Any = None
    shift: Any = None
    slope: Any = None  #: of PReLU

    def map(self, function: Callable[[Any], Any]) -> "ChannelParameters":
        """Apply `function` to those that are present."""
        return ChannelParameters(*(None if each is None else function(each) for each in self))

    def to_keywords(self) -> dict[str, Any]:
        """Those that are present, as keyword arguments of `convlab.conv`."""
        return {name: each for name, each in zip(CHANNEL_PARAMETER_NAMES, self) if each is not None}


NO_CHANNEL_PARAMETERS = ChannelParameters()


def check_channel_parameters(
    parameters: ChannelParameters, activation: str | None, leading_shape: Shape, dtype: str
) -> None:
    """Validate specs or tensors. `leading_shape` is the result's (N, K), or (K,) if it is unbatched."""
    if activation == "prelu" and parameters.slope is None:
        raise ConvError('activation="prelu" requires `slope`, an array of shape (out_channels,).')
    if activation != "prelu" and parameters.slope is not None:
        raise ConvError(
            f'slope requires activation="prelu", got {activation!r}.\n'
            'For a constant slope, write activation="leaky_relu(0.2)".'
        )
    for name, parameter in parameters.to_keywords().items():
        shape, parameter_dtype = tuple(parameter.shape), str(parameter.dtype).removeprefix("torch.")
        if not shape or shape != leading_shape[-len(shape) :]:
            per_sample = f" or (N, out_channels) = {leading_shape}" if len(leading_shape) > 1 else ""
            raise ConvError(
                f"{name} must have shape (out_channels,) = {leading_shape[-1:]}{per_sample}, got {shape}."
            )
        if parameter_dtype not in (dtype, "float32"):
            expected = dtype if dtype == "float32" else f"{dtype} or float32"
            raise ConvError(f"{name} must be {expected}, got {parameter_dtype}.")
