"""Folding a per-channel scale and shift into a convolution's weight and bias, and keys for the results."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class FoldedKey(NamedTuple):
    """Identifies a folded weight or bias across the graphs of one model."""

    signature: str  #: of the expression that computes it from the model's tensors
    is_scaled: bool
    transposed_groups: int  #: `groups` of a transposed convolution, and 0 for any other

    def get_scale_key(self) -> "FoldedKey":
        """The key of the per-channel scale that this weight has if it is not multiplied by it."""
        return self._replace(signature=f"scale of {self.signature}")


#: Appended to a weight's name, it gives the name of its scale.
SCALE_SUFFIX = "_scale"

#: The key of an unfolded tensor is its path in the model.
WeightKey = FoldedKey | str


def fold_affine(
    w: Tensor, bias: Tensor | None, scale: Tensor, shift: Tensor, transposed_groups: int
) -> tuple[Tensor, Tensor]:
    """The weight and bias that compute `scale * y + shift`. Those two have shape (out_channels,)."""
    w_scale = scale[:, None]
    if transposed_groups:  # w has shape (in_channels, out_channels / groups, *kernel_size)
        w_scale = scale.view(transposed_groups, -1).repeat_interleave(len(w) // transposed_groups, dim=0)
    scaled = w * w_scale.reshape(*w_scale.shape, *(1,) * (w.dim() - 2))
    w = torch.empty_like(w, dtype=scale.dtype).copy_(scaled)  # the layout of w determines that of y
    return w, shift.clone() if bias is None else bias * scale + shift


def needs_float32(tensor: Tensor, key: Any, dtype: torch.dtype) -> bool:
    """Whether `tensor` must not be converted to `dtype`.

    A folded scale or bias is never rounded to half precision: its error would be the same at every position,
    and not average out. A folded weight may overflow float16, or have an output channel that underflows it.
    """
    if not (isinstance(key, FoldedKey) and key.is_scaled) or dtype.itemsize > 2:
        return False
    if tensor.dim() == 1:
        return True
    if dtype != torch.float16 or tensor.dtype == dtype or tensor.is_meta:
        return False
    if key.transposed_groups:
        tensor = tensor.unflatten(0, (key.transposed_groups, -1)).transpose(1, 2).flatten(0, 1)
    channels = tensor.flatten(1).float()
    errors = (channels.half() - channels).abs().sum(1)
    return not bool((errors <= torch.finfo(torch.float16).eps * channels.abs().sum(1)).all())
