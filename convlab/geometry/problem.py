"""`Problem`: the immutable description of a convolution, from which its algorithm is selected."""

from dataclasses import dataclass, fields, replace
from math import prod
from typing import Any, Self

from convlab.geometry.epilogue import NO_CHANNEL_PARAMETERS, ChannelParameters
from convlab.geometry.errors import format_shape
from convlab.geometry.layouts import Layout
from convlab.geometry.options import Options
from convlab.geometry.sizes import Axis, PaddingPairs, Shape, span
from convlab.geometry.spec import Spec

#: Each pass reads two tensors and writes the third: (a, b, result). In CUTLASS: fprop, dgrad and wgrad.
DIRECTIONS = {
    "forward": ("x", "w", "y"),
    "backward_input": ("y", "w", "x"),
    "backward_weight": ("x", "y", "w"),
}


@dataclass(frozen=True)
class Problem:
    """One pass of one convolution, without its data. Construct it with `Problem.of`.

    x, w and y always refer to the regular convolution, in which output `o` reads the inputs
    `o·stride − before + tap·dilation`. dx, dw and dy use the specs x, w and y. A transposed convolution
    is therefore a backward_input pass, with its input as y and its result as x.

    The epilogue has these steps, each of which is optional:

        z = channel_scale·(accumulator + bias) + channel_shift
        y = activation(z + residual_scale·residual), or activation(z) + residual_scale·residual

    With int8 x and w, it first scales the int32 accumulator, and y is int8 or float32. Scale factors are
    run-time arguments.
    """

    direction: str
    x: Spec
    w: Spec
    y: Spec
    stride: Shape
    padding: PaddingPairs  #: (before, after) per spatial dimension; a negative `after` crops
    dilation: Shape
    groups: int = 1
    flip: bool = False  #: reverse the filter: true convolution instead of cross-correlation
    bias: Spec | None = None
    residual: Spec | None = None
    activation: str | None = None
    options: Options = Options()  # noqa: RUF009 (immutable)
    device: str = "cpu"
    library: str = "numpy"  #: the array library: "numpy", "torch" or "pycuda"
    transposed: bool = False  #: the caller asked for a transposed convolution; algorithms ignore this
    w_scale: Spec | None = None  #: int8's per-channel weight scales; None for a per-tensor scale
    channel_parameters: ChannelParameters = NO_CHANNEL_PARAMETERS  #: their specs
    residual_after_activation: bool = False  #: True only if there is both a residual and an activation

    @staticmethod
    def of(x: Any, w: Any, *arguments: Any, **keywords: Any) -> "Problem":
        """The problem of a call, under the current options.

        Args:
            x, w: Arrays or shape tuples, (N, C, *spatial) and (K, C / groups, *kernel).
            *arguments, **keywords: Those of `convlab.conv`, or for int8 of `convlab.int8.conv`. For `bias`,
                `residual`, `w_scale`, `channel_scale`, `channel_shift` or `slope`, True means an array of the
                required shape.
            direction: "forward" (the default), "backward_input" or "backward_weight".
            transposed, output_padding: For `conv_transpose`.
            dtype, channels_last, lanes: With shapes only. By default "float32", False and 1. For int8,
                `lanes` may be 4 or 32, for NCHW4 or NCHW32.
            device, library: With shapes only. "cpu", "cuda" or, for `explain`, a deviceless GPU such as
                "h100"; and "numpy", "torch" or "pycuda".
        """
        from convlab.runtime.describe import describe_call  # deferred: geometry cannot inspect arrays

        return describe_call(x, w, *arguments, **keywords)

    # The operands of this pass.

    @property
    def a(self) -> Spec:
        return self.get_spec(DIRECTIONS[self.direction][0])

    @property
    def b(self) -> Spec:
        return self.get_spec(DIRECTIONS[self.direction][1])

    @property
    def result(self) -> Spec:
        return self.get_spec(DIRECTIONS[self.direction][2])

    @property
    def swaps_operands(self) -> bool:
        """Whether the caller passes `b` before `a`, since a transposed convolution's input is y."""
        return self.transposed and self.direction == "backward_weight"

    def get_spec(self, name: str) -> Spec:
        """The spec called "x", "w" or "y"."""
        return {"x": self.x, "w": self.w, "y": self.y}[name]

    # Sizes.

    @property
    def dtype(self) -> str:
        return self.x.dtype

    @property
    def rank(self) -> int:
        """The number of spatial dimensions."""
        return len(self.stride)

    @property
    def batch(self) -> int:
        return self.x.shape[0]

    @property
    def in_channels(self) -> int:
        return self.x.shape[1]

    @property
    def out_channels(self) -> int:
        return self.y.shape[1]

    @property
    def group_in_channels(self) -> int:
        return self.w.shape[1]

    @property
    def group_out_channels(self) -> int:
        return self.out_channels // self.groups

    @property
    def kernel(self) -> Shape:
        return self.w.shape[2:]

    @property
    def axes(self) -> tuple[Axis, ...]:
        before, after = zip(*self.padding, strict=True)
        return tuple(map(Axis, self.kernel, self.stride, self.dilation, before, after))

    @property
    def flops(self) -> int:
        """The multiplications and additions of direct convolution, which are equal in all three passes."""
        return 2 * self.y.size * self.group_in_channels * prod(self.kernel)

    @property
    def bytes_moved(self) -> int:
        """The memory traffic if each array is read or written exactly once."""
        return sum(spec.nbytes for spec in (self.x, self.w, self.y, self.bias, self.residual) if spec)

    @property
    def bytes_needed(self) -> int:
        """`bytes_moved` without the inputs that the stride skips."""
        if self.direction == "backward_input":  # their gradient is zero, and must be written
            return self.bytes_moved
        sizes = zip(self.x.shape[2:], self.y.shape[2:], self.kernel, strict=True)
        read_count = self.batch * self.in_channels * prod(min(x, y * kernel) for x, y, kernel in sizes)
        return self.bytes_moved - (self.x.size - read_count) * self.x.itemsize

    # Properties for support checks.

    @property
    def is_strided(self) -> bool:
        return max(self.stride) > 1

    @property
    def is_dilated(self) -> bool:
        return max(self.dilation) > 1

    @property
    def is_depthwise(self) -> bool:
        """Whether each group has one input channel and one output channel."""
        return self.groups == self.in_channels == self.out_channels

    @property
    def has_tail(self) -> bool:
        """Whether there is an epilogue: a bias, a residual, an activation or per-channel scales."""
        return any((self.bias, self.residual, self.activation, self.w_scale, *self.channel_parameters))

    @property
    def has_extended_epilogue(self) -> bool:
        """Whether the epilogue has channel parameters, or adds the residual after the activation."""
        return self.residual_after_activation or any(self.channel_parameters)

    @property
    def epilogue_steps(self) -> list[str]:
        """The names of the epilogue's steps: those of `convlab.conv`'s arguments, and the activation's."""
        steps = [name for name in ("w_scale", "residual", "bias") if getattr(self, name)]
        steps += self.channel_parameters._replace(slope=None).to_keywords()
        steps += [self.activation.partition("(")[0]] if self.activation else []
        return steps + ["residual_after_activation"] * self.residual_after_activation

    @property
    def is_vectorized(self) -> bool:
        """Whether any array is in NCHW4 or NCHW32."""
        return any(spec.lanes > 1 for spec in (self.x, self.w, self.y, self.residual) if spec)

    @property
    def is_deviceless(self) -> bool:
        """Whether its GPU is only described, so that the problem can be explained but not run."""
        return self.library == "deviceless"

    @property
    def on_gpu(self) -> bool:
        """Whether it runs on an NVIDIA GPU."""
        return self.device.startswith("cuda")

    @property
    def allows_tf32(self) -> bool:
        """PyTorch runs depthwise convolutions in float32 regardless of its flags, and SSIM relies on that."""
        is_per_channel = self.is_depthwise or (self.groups > 1 and self.group_in_channels == 1)
        return self.options.allow_tf32 and self.dtype == "float32" and not is_per_channel

    @property
    def even_padding(self) -> Shape | None:
        """The equivalent symmetric padding, one integer per dimension, or None if there is none."""
        for axis, inputs, outputs in zip(self.axes, self.x.shape[2:], self.y.shape[2:], strict=True):
            if (inputs + 2 * axis.before - span(axis.kernel, axis.dilation)) // axis.stride + 1 != outputs:
                return None
        return tuple(before for before, _ in self.padding)

    def is_packed(self, *, channels_last: bool) -> bool:
        """Whether x, w, y and the residual are all contiguous in that layout."""
        specs = (self.x, self.w, self.y, self.residual)
        return all(spec.is_packed(channels_last=channels_last) for spec in specs if spec)

    @property
    def layout(self) -> Layout | None:
        """The layout in which all the arrays are packed, if there is one."""
        is_first, is_last = self.is_packed(channels_last=False), self.is_packed(channels_last=True)
        if is_last and (self.in_channels > 1 or not is_first):
            return "channels_last"
        return "channels_first" if is_first else None

    # Derived problems.

    def with_rank(self, rank: int) -> Self:
        """The equivalent problem with `rank` spatial dimensions: 1-D is 2-D with height 1."""
        extra = rank - self.rank
        if extra <= 0:
            return self
        return replace(
            self,
            x=self.x.with_rank(rank),
            w=self.w.with_rank(rank),
            y=self.y.with_rank(rank),
            residual=self.residual and self.residual.with_rank(rank),
            stride=(1,) * extra + self.stride,
            padding=((0, 0),) * extra + self.padding,
            dilation=(1,) * extra + self.dilation,
        )

    def without_epilogue(self) -> Self:
        return replace(
            self,
            bias=None,
            residual=None,
            activation=None,
            w_scale=None,
            channel_parameters=NO_CHANNEL_PARAMETERS,
            residual_after_activation=False,
        )

    def with_options(self, **changes: Any) -> Self:
        return replace(self, options=self.options._replace(**changes))

    # Formatting.

    @property
    def dtype_label(self) -> str:
        """The input dtype, and for int8 the output's too. Autotune cache keys contain this exact text."""
        if self.dtype != "int8":
            return self.dtype
        return f"int8 → {self.y.dtype}" + ", a scale for each channel" * bool(self.w_scale)

    def __str__(self) -> str:
        details = []
        if self.is_strided:
            details.append(f"stride {format_shape(self.stride)}")
        if any(map(any, self.padding)):
            symmetric = self.even_padding
            details.append(f"padding {format_shape(symmetric) if symmetric else list(self.padding)}")
        if self.is_dilated:
            details.append(f"dilation {format_shape(self.dilation)}")
        if self.groups > 1:
            details.append(f"{self.groups} groups")
        if self.flip:
            details.append("flipped")
        if self.transposed:
            details.append("for a transposed convolution")
        parameters = self.channel_parameters.to_keywords().items()
        epilogue = [
            "bias" if self.bias else None,
            *(f"{name} {format_shape(spec.shape)}" for name, spec in parameters),
            self.activation,
        ]
        if self.residual:
            epilogue.insert(len(epilogue) if self.residual_after_activation else 0, "residual")
        lines = [
            " + ".join(filter(None, [self.direction, *epilogue])) + f", {self.dtype_label}, on {self.device}",
            f"x {self.x}, w {self.w}, y {self.y}",
            ", ".join(details),
            self.options.format_non_defaults(),
        ]
        return "\n  ".join(filter(None, lines))

    def repro(self, algorithm: str | None = None) -> str:
        """A script that runs this problem on random data, and verifies the result."""
        values = {field.name: repr(getattr(self, field.name)) for field in fields(self)}
        values["options"] = f"Options({self.options.format_non_defaults()})"
        names = "ChannelParameters, Options, Problem, Spec" + ", VectorSpec" * self.is_vectorized
        return "\n".join(
            [
                f"from convlab.geometry import {names}",
                "from convlab.tuning import verify",
                "",
                "problem = Problem(",
                *(f"    {name}={value}," for name, value in values.items()),
                ")",
                f"print(verify(problem, algorithm={algorithm!r}))",
                "",
            ]
        )
