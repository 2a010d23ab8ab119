"""Subclasses, freed storage, odd strides and mutable arguments: a correct result or a `ConvError`."""

import numpy as np
import pytest
import torch
from helpers import ACTIVATIONS, make_random_array
from torch.nn import functional as F
from torch.testing._internal.two_tensor import TwoTensor

import convlab
from convlab import ConvError, Problem, int8

every_device = pytest.mark.parametrize("device_name", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
SHAPES = {"x": (2, 3, 9), "w": (4, 3, 2), "bias": (4,), "residual": (2, 4, 8), "out": (2, 4, 8)}


def make_tensors(device_name="cpu"):
    """In float64, for which a GPU compiles no convolution kernel."""
    torch.manual_seed(0)
    return {
        name: torch.randn(shape, dtype=torch.float64, device=device_name) for name, shape in SHAPES.items()
    }


def compute_expected(x, w, bias, residual, out=None):
    return F.conv1d(x, w, bias) + residual


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("container", [list, np.array, torch.tensor])
@pytest.mark.parametrize("name", ["conv", "conv_transpose"])
def test_backward_ignores_later_changes_to_arguments(name, container, create_graph):
    x, w = (torch.from_numpy(make_random_array(shape)).requires_grad_() for shape in [(2, 3, 9), (3, 3, 3)])
    expected = torch.autograd.grad(getattr(F, f"{name}1d")(x, w, padding=1).square().sum(), (x, w))
    convlab.runtime.dispatch.clear_plan_cache()
    spacing = container([1])
    outputs = [getattr(convlab, name)(x, w, padding=each, dilation=each) for each in (spacing, (1,))]
    spacing[0] = 2
    for y in outputs:
        actual = torch.autograd.grad(y.square().sum(), (x, w), create_graph=create_graph)
        torch.testing.assert_close(actual, expected)


@every_device
@pytest.mark.parametrize("name", SHAPES)
def test_wrapper_subclass_as_any_argument(name, device_name):
    tensors = make_tensors(device_name)
    if name != "out":
        del tensors["out"]
    halves = tensors[name], tensors[name] + 100
    expected = [compute_expected(**tensors | {name: half}) for half in halves]
    y = convlab.conv(**tensors | {name: TwoTensor(*halves)})
    torch.testing.assert_close([y.a, y.b], expected)


@pytest.mark.parametrize("mask", [(True, True, True), (False, False, True)])
def test_wrapper_subclass_as_output_gradient(mask):
    x, w, _, dy, other = make_tensors().values()
    actual = convlab.conv_backward(TwoTensor(dy, other), x, w, mask=mask)
    for half, plain in [("a", dy), ("b", other)]:
        expected = convlab.conv_backward(plain, x, w, mask=mask)
        torch.testing.assert_close([getattr(gradient, half, None) for gradient in actual], list(expected))


def test_plan_and_int8_reject_wrapper_subclass():
    x, w, bias, _, _ = make_tensors().values()
    wrapper = TwoTensor(bias.float(), bias.float())
    with pytest.raises(ConvError, match="TwoTensor defines __torch_dispatch__"):
        convlab.plan(Problem.of(x.float(), w.float(), True))(x.float(), w.float(), bias=wrapper)
    with pytest.raises(ConvError, match="TwoTensor defines __torch_dispatch__"):
        int8.conv(x.to(torch.int8), w.to(torch.int8), wrapper, x_scale=1.0, w_scale=1.0)


def test_zero_tensor_as_residual():
    x, w, _, residual, _ = make_tensors().values()
    zeros = torch._efficientzerotensor(residual.shape, dtype=residual.dtype)
    torch.testing.assert_close(convlab.conv(x, w, residual=zeros), F.conv1d(x, w))


@every_device
@pytest.mark.parametrize("warm_up_count", [0, 1, 3])
@pytest.mark.parametrize(("offset", "remaining_bytes"), [(0, 0), (16, 0), (0, 8)])
@pytest.mark.parametrize("name", SHAPES)
def test_freed_storage_is_rejected(name, offset, remaining_bytes, warm_up_count, device_name):
    tensors = make_tensors(device_name)
    flat = torch.cat([tensors[name].new_zeros(offset), tensors[name].flatten()])
    given = tensors | {name: flat[offset:].view(SHAPES[name])}
    convlab.runtime.dispatch.clear_plan_cache()
    for _ in range(warm_up_count):
        convlab.conv(**given)
    flat.untyped_storage().resize_(remaining_bytes)
    with pytest.raises(ConvError, match=f"bytes of storage, but has {remaining_bytes}"):
        convlab.conv(**given)
    torch.testing.assert_close(convlab.conv(**tensors), compute_expected(**tensors))


@pytest.mark.parametrize("warm_up_count", [0, 1, 3])
@pytest.mark.parametrize("is_autocast", [False, True])
@pytest.mark.parametrize("index", [np.s_[..., :8], np.s_[2:]], ids=["gaps", "offset"])
def test_view_beyond_a_shrunk_storage_is_rejected(index, is_autocast, warm_up_count):
    """The storage is still larger than the view's `nbytes`, and lacks only the view's last element."""
    base, w = torch.randn(4, 3, 12), torch.randn(5, 3, 2)
    x = base[index]
    end = x[-1, -1, -1].storage_offset() * x.itemsize
    convlab.runtime.dispatch.clear_plan_cache()
    with torch.autocast("cpu", enabled=is_autocast):
        for _ in range(warm_up_count):
            convlab.conv(x.new_zeros(base.shape).as_strided(x.shape, x.stride()), w)
        base.untyped_storage().resize_(end)
        with pytest.raises(ConvError, match=f"needs {end + 4} bytes of storage, but has {end}"):
            convlab.conv(x, w)


@every_device
@pytest.mark.parametrize(
    "entry_point", ["backward", "autocast", "silu", "plan", "activation_backward", "int8", "dbias"]
)
def test_freed_storage_is_rejected_at_every_entry_point(entry_point, device_name):
    x, w, _, dy, _ = make_tensors(device_name).values()
    y, plan = convlab.conv(x.requires_grad_(), w), convlab.plan(Problem.of(x, w))
    single, half, quantized = w.float(), w.half(), w.to(torch.int8)
    calls = {
        "backward": lambda: y.backward(y.detach()),
        "autocast": torch.autocast(device_name, torch.float16)(lambda: convlab.conv(x.float(), single)),
        "silu": lambda: convlab.conv(x.half(), half, activation="silu"),
        "plan": lambda: plan(x, w),
        "activation_backward": lambda: convlab.activation_backward(w, w, "relu"),
        "int8": lambda: int8.conv(x.to(torch.int8), quantized, x_scale=1.0, w_scale=1.0),
        "dbias": lambda: convlab.conv_backward(dy, x, w.new_empty(w.shape), mask=(False, False, True)),
    }
    for tensor in (w, single, half, quantized, dy):
        tensor.untyped_storage().resize_(0)
    with pytest.raises(ConvError, match="bytes of storage, but has 0"):
        calls[entry_point]()


class NoArithmetic(np.ndarray):
    __array_ufunc__ = None


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("subclass", [np.matrix, NoArithmetic])
def test_ndarray_subclass_is_read_as_plain_array(subclass):
    x, w, dy = (
        make_random_array((5, 5)),
        make_random_array((5, 5, 3), seed=1),
        make_random_array((5, 5), seed=2),
    )
    quantized = int8.quantise(w, 0.1)
    calls = [
        *(lambda x, dy, name=name: [convlab.activation_backward(dy, x, name)] for name in ACTIVATIONS),
        lambda x, dy: [convlab.conv(x, w, padding=1, residual=dy, activation="silu")],
        lambda x, dy: [convlab.conv(x, w, padding=1, residual=dy, activation="silu", algorithm="im2col")],
        lambda x, dy: convlab.conv_backward(dy, x, w, padding=1),
        lambda x, dy: [int8.quantise(x, int8.scale_for(dy, axis=0))],
        lambda x, dy: [int8.conv(x.astype(np.int8), quantized, x_scale=1.0, w_scale=0.1)],
    ]
    for call in calls:
        for actual, expected in zip(call(x.view(subclass), dy.view(subclass)), call(x, dy), strict=True):
            assert type(actual) is np.ndarray
            np.testing.assert_array_equal(actual, expected, strict=True)
    out = np.empty_like(x).view(subclass)
    assert convlab.conv(x, w, padding=1, out=out) is out
    np.testing.assert_array_equal(np.asarray(out), convlab.conv(x, w, padding=1))


def copy_to_record_field(array):
    """The stride of the first dimension, of size 1, is then no multiple of the item size."""
    records = np.zeros(1, [("values", array.dtype, array.shape[1:]), ("flag", "u1")])
    records["values"] = array
    return records["values"]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("algorithm", [None, "im2col", "banded", "definition"])
def test_odd_byte_stride_along_size_1_dimension(algorithm, dtype):
    shapes = (1, 3, 9), (1, 3, 2), (1,), (1, 1, 8)
    arrays = [make_random_array(shape, dtype, seed) for seed, shape in enumerate(shapes)]

    def run_passes(x, w, bias, dy):
        y = convlab.conv(x, w, bias, residual=dy, algorithm=algorithm, out=copy_to_record_field(dy))
        return y, *convlab.conv_backward(dy, x, w, algorithm=algorithm)

    for actual, expected in zip(run_passes(*map(copy_to_record_field, arrays)), run_passes(*arrays)):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("index", [0, 1, 2], ids=["x", "w", "bias"])
def test_constant_gradient_can_be_differentiated(index, is_traced):
    def differentiate_twice(convolve):
        inputs = list(make_tensors().values())[:3]
        leaf = inputs[index].requires_grad_()
        inputs[1].requires_grad_(index > 0)  # PyTorch's dbias requires grad only if x or w does
        (gradient,) = torch.autograd.grad(convolve(*inputs).sum(), leaf, create_graph=True)
        gradient.mul_(2).square().sum().backward()
        return gradient, leaf.grad

    expected = differentiate_twice(F.conv1d)
    if is_traced:
        with torch.autograd.forward_ad.dual_level():
            torch.testing.assert_close(differentiate_twice(convlab.conv), expected)
    else:
        torch.testing.assert_close(differentiate_twice(convlab.conv), expected)


@pytest.mark.parametrize("value", [np.nan, np.inf, 0, -1, 1e-35])
def test_invalid_channel_scale_is_rejected(value, device):
    x, w = (device.upload(int8.quantise(make_random_array(shape), 0.1)) for shape in [(2, 3, 9), (4, 3, 2)])
    scales = device.upload(np.float32([1, 2, value, 3]))
    for _ in range(2):
        with pytest.raises(ConvError, match=r"w_scale\[2\] must be from"):
            int8.conv(x, w, x_scale=1.0, w_scale=scales)
    with pytest.raises(ConvError, match=r"scale\[2\] must be from"):
        int8.quantise(device.upload(make_random_array((4, 3))), scales)
    with pytest.raises(ConvError, match=r"scale\[2\] must be from"):
        int8.dequantise(w, scales)


@every_device
def test_channel_scale_is_checked_again_after_a_write(device_name):
    x, w = (
        torch.randint(-9, 9, shape, dtype=torch.int8, device=device_name) for shape in [(2, 3, 9), (4, 3, 2)]
    )
    scales = torch.full((4,), 0.5, device=device_name)
    int8.conv(x, w, x_scale=1.0, w_scale=scales)
    scales[1] = 0
    with pytest.raises(ConvError, match=r"w_scale\[1\]"):
        int8.conv(x, w, x_scale=1.0, w_scale=scales)


INVALID_INPUTS = {
    "channel count": torch.ones(1, 2, 9),
    "rank": torch.ones(9),
    "size": torch.ones(1, 3, 1),
    "dtype": torch.ones(1, 3, 9, dtype=torch.float64),
    "ndarray": np.ones((1, 3, 9), np.float32),
    "list": [1.0],
    "None": None,
}


@pytest.mark.parametrize("x", INVALID_INPUTS.values(), ids=INVALID_INPUTS)
def test_converted_layer_raises_same_exception_type_as_pytorch(x):
    layer = torch.nn.Conv1d(3, 4, 2)
    with pytest.raises((RuntimeError, TypeError)) as original:
        layer(x)
    with pytest.raises(original.type) as converted:
        convlab.nn.convert(layer)(x)
    assert isinstance(converted.value, ConvError) and isinstance(converted.value, ValueError)


def test_oversized_result_raises_out_of_memory_error():
    with pytest.raises(torch.OutOfMemoryError, match=r"needs .* GiB"):
        convlab.conv(torch.ones(1, 3, 9, 7), torch.ones(4, 3, 2, 2), padding=1_000_000)
