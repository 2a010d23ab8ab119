"""One set of weights for all the graphs of a fused model, so that an edit or a load applies to each."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor, fx, nn

from convlab.devices.torch_internals import get_version
from convlab.geometry import ConvError
from convlab.nn.passes.dataflow import compute_checksum
from convlab.nn.passes.weight_folding import SCALE_SUFFIX, FoldedKey, WeightKey, needs_float32
from convlab.nn.tracing import Trace


class WeightStore:
    """The parameters and buffers of the first graph's `module`. `keys` identifies each, by its name."""

    def __init__(self, module: fx.GraphModule, keys: dict[str, WeightKey], is_edited: bool = False) -> None:
        self.module, self.keys, self.is_edited = module, keys, is_edited
        self.is_accessed = False  #: whether a caller has obtained the weights since the last check
        self._checksums = self._compute_checksums()

    def get_tensors(self) -> dict[WeightKey, Tensor]:
        return {key: getattr(self.module, name) for name, key in self.keys.items()}

    def get_versions(self) -> list[int]:
        return list(map(get_version, self.module.parameters()))

    def has_changed_since(self, versions: list[int]) -> bool:
        """Checksums are too slow for every call, so they are compared only after an access."""
        is_accessed, self.is_accessed = self.is_accessed, False
        return versions != self.get_versions() or (is_accessed and self.detect_edits())

    def detect_edits(self) -> bool:
        """Whether the weights no longer derive from the source model's. `.data` has no version counter."""
        self.is_edited = self.is_edited or self._checksums != self._compute_checksums()
        return self.is_edited

    def check_unedited(self, use: str) -> None:
        if self.detect_edits():
            raise ConvError(
                "the weights that were loaded into the fused model, or edited in it, "
                f"do not apply to {use}.\nLoad them into the original model, and fuse that."
            )

    def share_with(self, trace: Trace, keys: dict[str, WeightKey]) -> Trace:
        """Make `trace` read the stored tensors. After an edit, raises `ConvError` if it needs others."""
        module, stored_names = trace.module, {key: name for name, key in self.keys.items()}
        has_own_weights = not stored_names.keys() >= set(keys.values())
        if has_own_weights:
            self.check_unedited("this input, for which the model uses its weights in another way")
        for node in module.graph.find_nodes(op="get_attr"):
            key, value = keys.get(node.target), getattr(module, node.target)
            if key in stored_names:
                node.target = node.target if self.keys.get(node.target) == key else stored_names[key]
            elif isinstance(value, Tensor):
                node.target = f"own_{node.target}"
                vars(module)[node.target] = value
        # The dicts themselves are shared, so that replacing a parameter also applies to each graph.
        module._parameters, module._buffers = self.module._parameters, self.module._buffers
        module.recompile()
        return trace._replace(has_own_weights=has_own_weights)

    def move_into(self, module: fx.GraphModule, keys: dict[str, WeightKey]) -> None:
        """Give `module` the stored tensor objects. The folded ones take the values that `module` has."""
        for name, key in keys.items() & self.keys.items():
            tensor = getattr(self.module, name)
            if isinstance(key, FoldedKey):
                tensor.data = getattr(module, name).data
            setattr(module, name, tensor)

    @contextmanager
    def wrap_conversion(self, function: Callable[[Tensor], Tensor]) -> Iterator[Callable[[Tensor], Tensor]]:
        """Wrap the function that `.to` applies: some folded tensors stay in float32."""
        keys = {getattr(self.module, name): key for name, key in self.keys.items()}
        is_converted = False

        @cache  # by identity, so a tensor that the source model shares stays shared
        def convert_tensor(tensor: Tensor) -> Tensor:
            nonlocal is_converted
            result = function(tensor)
            if result is not tensor and not is_converted:
                is_converted = True
                self.detect_edits()  # while the old checksums still apply
            if needs_float32(tensor, keys.get(tensor), result.dtype):
                return torch.empty_like(result, dtype=torch.float32).copy_(tensor)
            return result

        yield convert_tensor
        if is_converted:
            self._checksums = self._compute_checksums()

    def prepare_load(self, state: dict[str, Tensor], prefix: str) -> bool:
        """Make the stored tensors able to hold those of `state`. Returns whether the graphs are now stale."""
        is_stale = self._match_scales(state, prefix)
        for name, old in self.module.state_dict(keep_vars=True).items():
            new = state.get(prefix + name, old)
            if needs_float32(new, self.keys.get(name), old.dtype):
                old.data, is_stale = old.float(), True
            self.is_edited = self.is_edited or old.is_meta or not torch.equal(old, new.to(old))
        return is_stale

    def _match_scales(self, state: dict[str, Tensor], prefix: str) -> bool:
        """Only a weight that was folded in half precision has a separate scale, and `state` may differ.

        Add a scale of ones to the side that lacks it. Returns whether any was added to the stored tensors.
        """
        is_added = False
        for name, key in list(self.keys.items()):
            scale_name = name + SCALE_SUFFIX
            if not (isinstance(key, FoldedKey) and key.is_scaled and prefix + name in state):
                continue
            if scale_name in self.keys:
                state.setdefault(prefix + scale_name, torch.ones_like(getattr(self.module, scale_name)))
            elif prefix + scale_name in state:
                w = getattr(self.module, name)
                ones = w.new_ones(
                    len(state[prefix + scale_name]), dtype=torch.promote_types(w.dtype, torch.float32)
                )
                self.module.register_parameter(scale_name, nn.Parameter(ones, requires_grad=False))
                self.keys[scale_name], self.is_edited, is_added = key.get_scale_key(), True, True
        return is_added

    def _compute_checksums(self) -> dict[str, int]:
        """Of the folded weights. The others are the source model's own tensors."""
        items = self.module.named_parameters()
        return {name: compute_checksum(x) for name, x in items if not isinstance(self.keys.get(name), str)}
