"""`Algorithm` and `Plan`: the interface of cuDNN's engines, the Triton kernels and the CPU algorithms."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from convlab.activations import ACTIVATIONS
from convlab.devices import Array
from convlab.geometry import ChannelParameters, Problem
from convlab.geometry.epilogue import NO_CHANNEL_PARAMETERS

#: Values for `Algorithm.epilogue_steps`. The first is its default, and must never grow.
BASIC_EPILOGUE_STEPS = frozenset(
    {"bias", "residual", "w_scale", "relu", "relu6", "sigmoid", "hswish", "silu", "gelu"}
)
ALL_EPILOGUE_STEPS = BASIC_EPILOGUE_STEPS.union(
    ACTIVATIONS, {"channel_scale", "channel_shift", "residual_after_activation"}
)


class Scales(NamedTuple):
    """The epilogue's coefficients, which are run-time arguments. `Problem` gives the formula."""

    x: float = 1.0  #: int8 only, like `w` and `y`: the accumulator is multiplied by x·w
    w: Any = 1.0  #: a float, or an array of shape (out_channels,) if the problem has a `w_scale`
    y: float | None = None  #: divides the result; None if the result is not quantized
    residual: float = 1.0
    channel_parameters: ChannelParameters = NO_CHANNEL_PARAMETERS  #: their arrays


#: The last argument of `Plan.run`. If the problem is floating-point and has no channel parameters, its only
#: coefficient is the residual's, and this is that float: a repeated call then constructs no object for it.
type Scale = float | Scales

#: run(a, b, out, bias, residual, scale) → out. `bias` and `residual` are None if the problem has none.
RunFunction = Callable[[Array, Array, Array, Array, Array, Any], Array]

#: Compiles one kernel. The result is cached, so further calls return at once.
BuildFunction = Callable[[], object]


class Plan(NamedTuple):
    """An algorithm prepared for one problem, like a cuDNN execution plan.

    `run` is called from any thread, with the problem's device current, on arrays that match the problem's
    specs. `out` is uninitialized, and does not alias `a`, `b`, `bias` or `residual`. Each run allocates its
    own workspace from the device, and keeps no state that depends on the data.
    """

    run: RunFunction
    workspace: int = 0  #: the bytes that one run allocates, apart from the result
    allocates: bool = False  #: `out` may be None, and `run` then returns a new array with the result's spec
    builds: tuple[BuildFunction, ...] = ()  #: the compilations that `run` needs; they may run concurrently
    #: Equal for two plans of one algorithm and layer if they run the same machine code. See `verification`.
    code_key: Hashable = None


class Algorithm(ABC):
    """One convolution algorithm, or a family of variants."""

    #: "family" or "family:variant". A rewrite prepends its own name and a slash.
    name: str
    #: FFT and Winograd: an input and its rounding error affect outputs whose receptive field excludes it.
    transforms: bool = False
    #: It may pad a tile with zero weights, and 0·NaN is NaN. Verification determines whether it does.
    may_propagate_nan: bool = False
    #: In backward_weight it may truncate float32 operands to TF32 instead of rounding them.
    truncates_tf32: bool = False
    #: A cuDNN algorithm that is not known to use tensor cores. In half precision it may be very slow.
    lacks_tensor_cores: bool = False
    #: Its results are bitwise reproducible.
    deterministic: bool = True
    #: Its plans are cheap to create, and defer compilation to `Plan.builds`.
    compiles: bool = False
    #: Each call takes tens of microseconds of host time, which CUDA events do not measure.
    slow_to_launch: bool = False
    #: A short description for reports, such as "tensor cores".
    notes: str = ""
    #: The `Problem.epilogue_steps` that it implements. `check_algorithm_support` rejects any other.
    epilogue_steps: frozenset[str] = BASIC_EPILOGUE_STEPS

    def variants(self, problem: Problem) -> Sequence["Algorithm"]:
        """The family's members for this problem, in order of expected speed.

        A family without any returns itself, so that its `why_not` can give the reason.
        """
        return [self]

    def find_variant(self, problem: Problem, name: str) -> "Algorithm | None":
        """The member called `name`, for a family whose `variants` are only the best of its members."""
        return None

    @abstractmethod
    def why_not(self, problem: Problem) -> str | None:
        """The support check: None if `problem` is supported, else the reason, with no capital or period.

        The caller enforces `epilogue_steps`, `allow_transforms`, `deterministic` and `workspace_limit`.
        """

    @abstractmethod
    def plan(self, problem: Problem) -> Plan:
        """Prepare for a supported problem. Raises `ConvError` if it turns out to be unsupported after all."""

    def estimate(self, problem: Problem) -> float | None:
        """The estimated run time in µs, or None. Autotuning compiles no kernel with a much worse estimate."""
        return None

    def fuses_epilogue(self, problem: Problem) -> bool:
        """Whether the epilogue runs in the same call as the convolution."""
        return True

    def get_toolchain(self) -> str | None:
        """The name and version of its code generator, if any. Generated code is verified on first use."""
        return None

    def get_leaves(self, problem: Problem) -> list[tuple["Algorithm", Problem]]:
        """The innermost algorithms under any rewrites, each with the problem that it receives."""
        return [(self, problem)]

    def __repr__(self) -> str:
        return f"<algorithm {self.name}>"


def to_scales(scale: Scale) -> Scales:
    return scale if isinstance(scale, Scales) else Scales(residual=scale)


def attach_parameters(scale: Scale, arrays: Sequence[Array]) -> Any:
    """`scale` with `arrays` as its `ChannelParameters`. It is unchanged if they are all None."""
    if all(array is None for array in arrays):
        return scale
    x, w, y, residual, _ = to_scales(scale)
    return Scales(x, w, y, residual, ChannelParameters(*arrays))


def map_scale_arrays(function: Callable[[Array], Array], scale: Scale) -> Any:
    """`scale` with `function` applied to each of its arrays."""
    if not isinstance(scale, Scales):
        return scale
    w = scale.w if isinstance(scale.w, float) else function(scale.w)
    return scale._replace(w=w, channel_parameters=scale.channel_parameters.map(function))


def slice_scale(scale: Scale, index: tuple[slice, ...]) -> Any:
    """The `scale` argument for the tile `result[index]`."""
    return map_scale_arrays(lambda array: array[index[2 - array.ndim : 2]], scale)


def check_algorithm_support(algorithm: Algorithm, problem: Problem) -> str | None:
    """`algorithm.why_not`, and a check that `algorithm` declares every step of the problem's epilogue."""
    missing = [step for step in problem.epilogue_steps if step not in algorithm.epilogue_steps]
    reason = f"its epilogue_steps lack {', '.join(missing)}" if missing else None
    return algorithm.why_not(problem) or reason
