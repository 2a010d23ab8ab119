"""Loading the fused models and state dicts that version 0.1.0 saved."""

from typing import Any

import torch
from torch import Tensor, fx, nn

from convlab.nn.fusion.weight_store import WeightStore
from convlab.nn.passes.weight_folding import SCALE_SUFFIX
from convlab.nn.tracing.guards import get_constant_key
from convlab.nn.tracing.trace import Trace, trace_call


def upgrade_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """A pickled `Fused` had no weight keys and no autocast state, and cleared `_source` after a load."""
    first_module, has_source = attributes["_modules"]["traced"], bool(attributes["_source"])

    def upgrade_trace(trace: Any) -> Trace:
        in_spec, *leaves = trace.static_key
        return trace._replace(
            static_key=(in_spec, *(x if type(x) is tuple else get_constant_key(x) for x in leaves)),
            autocast_state=() if has_source else None,
            has_own_weights=trace.module is not first_module,
        )

    del attributes["_known"]
    weights = WeightStore(first_module, {}, is_edited=not has_source)
    traces = list(map(upgrade_trace, attributes["_traces"]))
    return attributes | {"_traces": traces, "_weights": weights, "_watchers": {}, "_example": None}


def upgrade_state_dict(
    state: dict[str, Tensor], prefix: str, source: nn.Module, weights: WeightStore, example: Any
) -> None:
    """Fold, in `state`, the layers inside the model's own autocast blocks, which were saved unfolded.

    `example` is the first call: its leaves, with each tensor as (meta tensor, device), and its `in_spec`.
    """
    missing = [
        name for name in weights.keys if prefix + name not in state and not name.endswith(SCALE_SUFFIX)
    ]
    unfolded = {
        name: tensor
        for path, tensor in [*source.named_parameters(), *source.named_buffers()]
        if (name := fx.Graph().get_attr(path).name) not in weights.keys and prefix + name in state
    }
    if not (missing and unfolded):
        return
    with torch.no_grad():
        for name, tensor in unfolded.items():
            tensor.copy_(state.pop(prefix + name))
    metas, in_spec = example
    leaves = [torch.empty_like(leaf, device=device) if device else leaf for leaf, device in metas]
    refolded = trace_call(source, leaves, in_spec, {})[0][0].module.state_dict()
    for name, tensor in refolded.items():
        if name.startswith("fused_") and name.removesuffix(SCALE_SUFFIX) in missing:
            state[prefix + name] = tensor
    weights.is_edited = True
