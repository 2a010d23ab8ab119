"""`Fused`: a module that runs the first of its traces whose guards match a call, and traces on a miss."""

import logging
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import lru_cache
from typing import Any, Self

import torch
from torch import Tensor, nn

from convlab.devices.torch_internals import get_storage_id, pytree
from convlab.geometry import ConvError, format_shape
from convlab.nn.arguments import parse_example
from convlab.nn.fusion.upgrades import upgrade_attributes, upgrade_state_dict
from convlab.nn.fusion.watcher import AttributeWatcher
from convlab.nn.fusion.weight_store import WeightStore
from convlab.nn.passes.modes import get_autocast_state
from convlab.nn.state.copying import copy_model, copy_object
from convlab.nn.state.objects import SCALAR_TYPES, find_instances
from convlab.nn.state.snapshot import is_same_value
from convlab.nn.tracing.guards import find_first_indices, get_constant_key, needs_grad
from convlab.nn.tracing.trace import Trace, trace_call

log = logging.getLogger("convlab")

MAX_TRACES = 8
MAX_CACHED_CALLS = 256

_trace_lock = threading.RLock()  # torch.export replaces the model's tensors, and patches global state


def fuse(model: nn.Module, example: Any) -> "Fused":
    """A copy of `model.eval()` with its batch norms, residuals and activations fused into its convolutions.

    `model` is not modified. `example` is one input: a tensor, a tuple of args or a dict of kwargs. The copy
    accepts other sizes too. If a graph cannot reproduce the model, `ConvError` names the cause.

    >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
    >>> fuse(model, torch.randn(1, 3, 9, 9))
    Fused(Sequential: 1 convolution, 0 with a residual, 1 with an activation)
    """
    if isinstance(model, Fused):
        raise ConvError("model is already fused.")
    source = copy_model(model)
    for name, tensor in [*source.named_parameters(), *source.named_buffers()]:
        if nn.parameter.is_lazy(tensor):
            raise ConvError(f"self.{name} is uninitialized.\nCall the model once before fusing it.")
        # A copy of a TorchScript module holds clones, which are not leaves.
        (tensor if tensor.is_leaf else tensor.detach_()).requires_grad_(False)
    source.eval()  # an override of `train` may return None
    return Fused(source, *parse_example(example))


class Fused(nn.Module):
    """What `fuse` returns. `traced` holds the weights, and `print(fused.traced.code)` shows what runs.

    A graph records one control-flow path. If an input takes another (an odd height, where the model tests
    for that), the model is traced again, and a warning is logged.

    Any other attribute is that of the source model: the unfused copy from which the graphs are traced.
    """

    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.training = False
        self._watchers: dict[str, AttributeWatcher] = {}
        self._weights: Any = None
        self._set_traces([])
        leaves, in_spec = _flatten_call(args, kwargs)
        metas = [
            (torch.empty_like(x, device="meta"), x.device) if torch.is_tensor(x) else (x, None)
            for x in leaves
        ]
        self._example = metas, in_spec
        self._source = [model]  # in a list, which keeps it out of the state dict
        # The example may pass one tensor twice. The first graph is for distinct tensors.
        first = self._add_trace([x.detach() if isinstance(x, Tensor) else x for x in leaves], in_spec)
        if not first.matches_call(leaves, in_spec):
            self._add_trace(leaves, in_spec)
        vars(self)["_title"] = f"Fused({type(model).__name__}: {first.summary})"

    def forward(self, first: Any = ..., /, *others: Any, **kwargs: Any) -> Any:
        """`first` is named so that exporters, which read the signature, can make its sizes dynamic."""
        leaves, in_spec = _flatten_call(() if first is ... else (first, *others), kwargs)
        if torch.compiler.is_compiling() or torch.jit.is_tracing():  # symbolic sizes cannot be a cache key
            trace = self._find_trace(leaves, in_spec)
        else:
            if self._watchers or self._weight_versions:
                self._drop_stale_traces()
            key = in_spec, get_autocast_state(), needs_grad(leaves), *map(_get_cache_key, leaves)
            if len(leaves) > 1:
                key += tuple(find_first_indices(leaves))
            if not (entry := self._get_cache_entry(key)):
                entry.append(self._find_trace(leaves, in_spec))
            trace = entry[0]
        return trace.out_spec.unflatten(trace.module(*leaves))

    def _find_trace(self, leaves: list[Any], in_spec: Any) -> Trace:
        for trace in self._traces:
            if trace.matches_call(leaves, in_spec):
                return trace
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            raise ConvError("the fused model has no graph for this input yet.\nCall it once in eager mode.")
        shapes = ", ".join(format_shape(x.shape) for x in leaves if isinstance(x, Tensor))
        if not self._source:
            self._weights.check_unedited(f"this input ({shapes})")
        log.warning("no fused graph matches this input (%s), so the model is traced again", shapes)
        return self._add_trace(leaves, in_spec)

    def _add_trace(self, leaves: list[Any], in_spec: Any) -> Trace:
        with _trace_lock:
            weights = self._weights
            # With no graph left, as after `.double()`, unedited weights are refolded at the new precision.
            is_shared = weights and (self._traces or weights.detect_edits())
            stored = weights.get_tensors() if is_shared else {}
            (trace, keys), *dynamic_traces = trace_call(self._source[0], leaves, in_spec, stored)
            if is_shared:
                trace = weights.share_with(trace, keys)
            else:
                if weights:
                    weights.move_into(trace.module, keys)
                self._weights = WeightStore(trace.module, keys)
            traces = [*self._traces, trace]
            for dynamic_trace, keys in dynamic_traces:
                with suppress(ConvError):  # raised again by a call that needs this graph
                    traces.append(self._weights.share_with(dynamic_trace, keys))
            if not self._traces:
                self._modules["traced"] = trace.module
            self._set_traces([traces[0], *traces[1:][1 - MAX_TRACES :]])
            self._reset_watchers()
            return trace

    def _set_traces(self, traces: list[Trace]) -> None:
        self._traces = traces
        # An entry is a list that holds the matching trace, and is empty on a miss. Guards read the tensors,
        # and a cached function that took those would keep them alive.
        self._get_cache_entry: Any = lru_cache(MAX_CACHED_CALLS)(lambda key: [])
        # A graph with weights of its own is valid only until the shared ones are edited.
        has_own_weights = any(trace.has_own_weights for trace in traces)
        self._weight_versions = self._weights.get_versions() if has_own_weights else None

    def _drop_unshared_traces(self) -> None:
        self._set_traces([trace for trace in self._traces if not trace.has_own_weights])

    def _drop_stale_traces(self) -> None:
        if self._weight_versions and self._weights.has_changed_since(self._weight_versions):
            self._drop_unshared_traces()
        for name, watcher in self._watchers.items():
            is_changed, has_new_weights = watcher.detect_changes()
            if is_changed:
                self._invalidate_traces(name, has_new_weights)
        if not self._traces:
            self._reset_watchers()

    def _invalidate_traces(self, changed_name: str, has_new_weights: bool) -> None:
        if has_new_weights:
            self._weights.check_unedited(f"the new value of {changed_name}")
            self._weights = WeightStore(self._weights.module, {})
        self._set_traces([])

    def _reset_watchers(self) -> None:
        self._watchers = {name: AttributeWatcher(old.value, self) for name, old in self._watchers.items()}

    def _record_weight_access(self) -> None:
        if vars(self).get("_weight_versions"):
            self._weights.is_accessed = True

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        self._record_weight_access()  # `parameters` calls this, on a parent module too
        return super().named_modules(*args, **kwargs)

    def _save_to_state_dict(self, *args: Any) -> None:
        self._record_weight_access()
        super()._save_to_state_dict(*args)

    def __getattr__(self, name: str) -> Any:
        if name == "traced":
            self._record_weight_access()
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or not vars(self).get("_source"):
                raise
        value = getattr(self._source[0], name)
        if isinstance(value, SCALAR_TYPES) or torch.compiler.is_compiling():
            return value
        if self._weights.is_edited:
            reached = set(map(get_storage_id, find_instances(value, nn.Parameter)))
            if reached.difference(map(get_storage_id, self.parameters())):
                self._weights.check_unedited(f"its attribute {name}, which has the original weights")
        target = getattr(value, "__self__", value)  # each access to a method creates a new object
        if not any(watcher.value is target for watcher in self._watchers.values()):
            self._watchers[name] = AttributeWatcher(target, self)
        if target is value and name in self._watchers:
            self._watchers[name].record_access()
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name in vars(self) or name in dir(type(self)) or not vars(self).get("_source")
        if is_own or not hasattr(self._source[0], name):
            super().__setattr__(name, value)
        elif not is_same_value(old := getattr(self._source[0], name), value):
            self._invalidate_traces(name, isinstance(old, Tensor | nn.Module))
            setattr(self._source[0], name, value)

    def train(self, mode: bool = True) -> Self:
        """It stays in eval mode: batch norm is folded, and dropout is removed."""
        return super().train(False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Implements `.to`, `.half` and `.cuda`. A graph is specialized to dtypes, devices and layouts."""
        self._drop_stale_traces()
        before = list(map(_get_cache_key, self.state_dict().values()))
        with self._weights.wrap_conversion(fn) as convert_tensor:
            super()._apply(convert_tensor, recurse)
            for model in self._source:
                model._apply(convert_tensor, recurse)
        if before != list(map(_get_cache_key, self.state_dict().values())):
            self._set_traces([])
        self._reset_watchers()
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if self._example:
            upgrade_state_dict(state, f"{prefix}traced.", self._source[0], self._weights, self._example)
        if self._weights.prepare_load(state, f"{prefix}traced."):
            self._set_traces([])
        elif self._weights.is_edited:
            self._drop_unshared_traces()
        super()._load_from_state_dict(state, prefix, *args)

    def __getstate__(self) -> dict[str, Any]:
        self._drop_stale_traces()
        return super().__getstate__() | {"_get_cache_entry": None, "_watchers": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state if "_weights" in state else upgrade_attributes(state))
        self._set_traces(self._traces)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        duplicate = memo[id(self)] = type(self).__new__(type(self))
        duplicate.__setstate__(copy_object(self.__getstate__(), memo))
        return duplicate

    def __repr__(self) -> str:
        return self._title


def _flatten_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], Any]:
    return pytree.tree_flatten((args, {name: kwargs[name] for name in sorted(kwargs)}))


def _get_cache_key(x: Any) -> Hashable:
    return (x.shape, x.stride(), x.dtype, x.device) if isinstance(x, Tensor) else get_constant_key(x)
