"""Derivatives of every order, through each of PyTorch's autograd APIs, compared with PyTorch's own."""

import gc
import threading
import weakref
from functools import partial

import pytest
import torch
from helpers import ACTIVATIONS, apply_pytorch_activation

import convlab
import convlab.nn
from convlab import ConvError

F, func = torch.nn.functional, torch.func

#: function, x's shape, w's shape, keywords
GEOMETRIES = {
    "1d-causal": (convlab.conv, (2, 2, 5), (3, 2, 2), {"padding": "causal", "dilation": 2}),
    "2d-strided": (convlab.conv, (2, 2, 4, 5), (4, 1, 2, 3), {"stride": [2, 1], "padding": 1, "groups": 2}),
    "2d-flipped": (convlab.conv, (1, 1, 3, 4), (2, 1, 2, 2), {"padding": "same", "flip": True}),
    "3d": (convlab.conv, (1, 2, 2, 3, 4), (1, 2, 1, 2, 3), {}),
    "no-batch": (convlab.conv, (2, 3, 4), (3, 2, 2, 3), {}),
    "transposed": (convlab.conv_transpose, (2, 2, 3), (2, 2, 3), {"stride": 2, "padding": 1, "groups": 2}),
    "cropped": (convlab.conv_transpose, (1, 2, 1, 2), (2, 1, 2, 2), {"dilation": 2, "output_padding": 1}),
}


def make_tensors(*shapes, dtype=torch.float64, requires_grad=True):
    generator = torch.Generator().manual_seed(len(shapes))
    return [torch.randn(s, dtype=dtype, generator=generator).requires_grad_(requires_grad) for s in shapes]


def make_fused_function(geometry, activation=None):
    """A function of (x, w, bias, residual), and values for them."""
    convolve, x_shape, w_shape, keywords = GEOMETRIES[geometry]
    y_shape = convolve(*make_tensors(x_shape, w_shape), **keywords).shape

    def function(x, w, bias, residual):
        return convolve(x, w, bias, residual=residual, residual_scale=0.5, activation=activation, **keywords)

    return function, make_tensors(x_shape, w_shape, y_shape[1 - len(w_shape)], y_shape)


def check_derivatives(function, inputs):
    assert torch.autograd.gradcheck(
        function, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True
    )
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_first_and_second_derivatives_match_finite_differences(geometry):
    check_derivatives(*make_fused_function(geometry))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_first_and_second_derivatives_of_each_activation(activation):
    check_derivatives(*make_fused_function("2d-strided", activation))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradient_at_and_near_kinks_matches_pytorch(activation, dtype):
    kinks = torch.tensor([0, 0.3, 1, -1, 3, -3, 6], dtype=dtype)
    x = torch.cat([kinks, kinks.nextafter(kinks + 1), kinks.nextafter(kinks - 1)])
    x = x[(x == 0) | (x.abs() > 1e-9)].reshape(1, 1, -1).requires_grad_()  # oneDNN may flush subnormals
    actual = convlab.conv(x, torch.ones(1, 1, 1, dtype=dtype), activation=activation)
    (dy,) = make_tensors(x.shape, dtype=dtype, requires_grad=False)
    expected = torch.autograd.grad(apply_pytorch_activation(activation, x), x, dy)
    torch.testing.assert_close(torch.autograd.grad(actual, x, dy), expected)


def convolve_with_extended_epilogue(x, w, bias, residual, scale, shift, slope, is_after=True):
    parameters = dict(channel_scale=scale, channel_shift=shift, slope=slope, activation="prelu")
    return convlab.conv(
        x, w, bias, residual=residual, residual_scale=0.5, residual_after_activation=is_after, **parameters
    )


def make_extended_operands(batch=(2,), **keywords):
    shapes = (*batch, 2, 5), (3, 2, 2), (3,), (*batch, 3, 4), (*batch, 3), (3,), (3,)
    return make_tensors(*shapes, **keywords)


@pytest.mark.parametrize(("batch", "is_after"), [((2,), False), ((2,), True), ((), True)])
def test_first_and_second_derivatives_of_extended_epilogue(batch, is_after):
    function, inputs = (
        partial(convolve_with_extended_epilogue, is_after=is_after),
        make_extended_operands(batch),
    )
    with torch.no_grad():
        fused = function(*inputs)
    torch.testing.assert_close(function(*inputs), fused)
    check_derivatives(function, inputs)


@pytest.mark.parametrize("index", range(7))
def test_any_one_operand_of_extended_epilogue_may_require_grad(index):
    inputs, all_trainable = make_extended_operands(requires_grad=False), make_extended_operands()
    inputs[index].requires_grad_()
    for operands in (inputs, all_trainable):
        convolve_with_extended_epilogue(*operands).square().sum().backward()
    torch.testing.assert_close(inputs[index].grad, all_trainable[index].grad)


@pytest.mark.parametrize("is_autocast", [False, True])
def test_extended_epilogue_compiles_as_one_graph(is_autocast):
    inputs = make_extended_operands(dtype=torch.float32)
    compiled = torch.compile(
        convolve_with_extended_epilogue, backend="aot_eager", fullgraph=True, dynamic=True
    )
    with torch.autocast("cpu", enabled=is_autocast):
        actual, expected = compiled(*inputs), convolve_with_extended_epilogue(*inputs)
        with torch.no_grad():
            fused = convolve_with_extended_epilogue(*inputs)
    assert actual.dtype == fused.dtype == (torch.bfloat16 if is_autocast else torch.float32)
    torch.testing.assert_close(actual, expected)
    if not is_autocast:  # in bfloat16 the two paths round at different steps
        gradients = (torch.autograd.grad(y.square().sum(), inputs) for y in (actual, expected))
        torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("index", "shape", "message"),
    [(3, (3, 4), "residual has shape"), (4, (1, 3), "channel_scale must have"), (6, (1,), "slope must have")],
)
def test_extended_epilogue_does_not_broadcast_under_autograd(index, shape, message):
    inputs = make_extended_operands()
    (inputs[index],) = make_tensors(shape)
    with pytest.raises(ConvError, match=message):
        convolve_with_extended_epilogue(*inputs)


def test_extended_epilogue_is_traced_by_fx_and_runs_on_meta_tensors():
    inputs = make_extended_operands()
    traced = torch.fx.symbolic_trace(
        lambda *args: convolve_with_extended_epilogue(*(args[n] for n in range(7)))
    )
    torch.testing.assert_close(traced(*inputs), convolve_with_extended_epilogue(*inputs))
    assert convolve_with_extended_epilogue(*(tensor.to("meta") for tensor in inputs)).shape == (2, 3, 4)


@pytest.mark.parametrize("cls", [convlab.nn.Conv1d, convlab.nn.ConvTranspose1d])
def test_prelu_layer_trains_its_slope(cls):
    layer, (x,) = cls(2, 3, 2, activation="prelu", dtype=torch.float64), make_tensors((4, 2, 5))
    plain = cls.__bases__[1](2, 3, 2, dtype=torch.float64)
    plain.weight, plain.bias = layer.weight, layer.bias
    actual, expected = layer(x), F.prelu(plain(x), layer.slope)
    torch.testing.assert_close(actual, expected)
    parameters = list(layer.parameters())
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), parameters) for y in (actual, expected))
    )


@pytest.mark.parametrize("transposed", [False, True])
def test_conv_backward_is_differentiable(transposed):
    x_shape, y_shape = ((2, 3, 3), (2, 2, 7)) if transposed else ((2, 2, 7), (2, 3, 3))
    function = partial(convlab.conv_backward, stride=2, transposed=transposed)
    check_derivatives(function, make_tensors(y_shape, x_shape, (3, 2, 3)))


def test_activation_backward_is_differentiable():
    check_derivatives(
        partial(convlab.activation_backward, activation="silu"), make_tensors((2, 3, 5), (2, 3, 5))
    )


@pytest.mark.parametrize("activation", [None, *(name for name in ACTIVATIONS if name != "hsigmoid")])
def test_fourth_derivative_matches_pytorch(activation):
    def differentiate(function):
        x, w = make_tensors((2, 2, 5, 4), (3, 2, 3, 2))
        loss = function(x, w).pow(3).mean()
        for _ in range(4):
            gradients = torch.autograd.grad(loss, (x, w), create_graph=True)
            loss = sum(gradient.square().mean() for gradient in gradients).log()
        return gradients

    actual = differentiate(partial(convlab.conv, stride=2, activation=activation))
    torch.testing.assert_close(
        actual, differentiate(lambda x, w: apply_pytorch_activation(activation, F.conv2d(x, w, stride=2)))
    )


@pytest.mark.parametrize(
    ("trainable_index", "expected"), [(0, ["backward_input"]), (1, ["backward_weight"]), (2, [])]
)
def test_only_required_passes_run(convlab_calls, trainable_index, expected):
    inputs = make_tensors((2, 2, 5), (3, 2, 2), (3,), requires_grad=False)
    inputs[trainable_index].requires_grad_()
    convlab.conv(*inputs).square().sum().backward()
    assert convlab_calls == ["forward", *expected]


@pytest.mark.parametrize("prepare", [lambda leaf: leaf, torch.sin], ids=["leaves", "computed"])
@pytest.mark.parametrize(
    ("requested_index", "expected"), [(0, ["backward_input"]), (1, ["backward_weight"]), (2, [])]
)
def test_autograd_grad_runs_only_requested_passes(convlab_calls, requested_index, expected, prepare):
    inputs = make_tensors((2, 2, 5), (3, 2, 2), (3,))
    actual, reference = (
        torch.autograd.grad(convolve(*map(prepare, inputs)).square().sum(), inputs[requested_index])
        for convolve in (convlab.conv, F.conv1d)
    )
    torch.testing.assert_close(actual, reference)
    assert convlab_calls == ["forward", *expected]


@pytest.mark.parametrize(("trainable_index", "saved_index"), [(0, 1), (1, 0)])
def test_only_required_operands_are_saved_until_backward(trainable_index, saved_index):
    leaves = make_tensors((2, 2, 5), (3, 2, 2), requires_grad=False)
    leaves[trainable_index].requires_grad_()
    operands = [leaf + 1 for leaf in leaves]
    references = list(map(weakref.ref, operands))
    y = convlab.conv(*operands)
    del operands
    gc.collect()
    assert [reference() is not None for reference in references] == [
        index == saved_index for index in range(2)
    ]
    y.square().sum().backward()
    assert all(reference() is None for reference in references)


def test_overwritten_saved_tensor_raises_in_backward():
    x, w = make_tensors((2, 2, 5), (2, 2, 1))
    hidden = x + 1
    y = convlab.conv(hidden, w)
    with torch.no_grad():
        convlab.conv(x, w, out=hidden)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("shape", [(2, 2, 5), (2, 5)])
def test_result_may_be_modified_in_place(shape):
    x, w = make_tensors(shape, (3, 2, 2))
    actual, reference = (torch.autograd.grad(f(x, w).relu_().sum(), (x, w)) for f in (convlab.conv, F.conv1d))
    torch.testing.assert_close(actual, reference)


def test_out_is_rejected_when_an_operand_requires_grad():
    x, w = make_tensors((2, 2, 5), (3, 2, 2))
    with pytest.raises(ConvError, match="requires grad"):
        convlab.conv(x, w, out=torch.empty(2, 3, 4, dtype=torch.float64))


def test_zero_tensor_gradient_is_accepted():
    x, w = make_tensors((2, 2, 5), (3, 2, 2))
    convlab.conv(x, w).sgn().sum().backward()
    assert w.grad.count_nonzero() == 0


def test_empty_batch_gives_zero_gradients():
    x, w, bias = make_tensors((0, 3, 3, 3), (3, 3, 3, 3), (3,))
    convlab.conv(x, w, bias).sum().backward()
    assert x.grad.shape == x.shape
    assert w.grad.count_nonzero() == bias.grad.count_nonzero() == 0


@pytest.mark.parametrize("create_graph", [False, True])
def test_options_and_flags_propagate_to_backward_in_another_thread(planned_problems, create_graph):
    x, w = make_tensors((2, 2, 5), (3, 2, 2))
    torch.use_deterministic_algorithms(True)
    try:
        with convlab.options(workspace_limit=1 << 20):
            y = convlab.conv(x, w)
    finally:
        torch.use_deterministic_algorithms(False)
    thread = threading.Thread(
        target=torch.autograd.grad, args=(y.square().sum(), (x, w), None, None, create_graph)
    )
    thread.start()
    thread.join()
    assert [(p.options.deterministic, p.options.workspace_limit) for p in planned_problems] == [
        (True, 1 << 20)
    ] * 3


def test_mutating_a_list_argument_does_not_affect_later_gradients():
    square, wide, w = make_tensors((1, 2, 8, 8), (1, 2, 4, 16), (3, 2, 3, 3))
    spacing = [1, 1]
    convlab.conv(square, w, padding=spacing, dilation=spacing).sum().backward()
    spacing[:] = 2, 2
    actual, reference = (
        torch.autograd.grad(convolve(wide, w, padding=(1, 1), dilation=(1, 1)).square().sum(), wide)
        for convolve in (convlab.conv, F.conv2d)
    )
    torch.testing.assert_close(actual, reference)


def test_plans_are_reused_until_gradient_layout_or_options_change(planned_problems):
    x, w = make_tensors((2, 2, 5, 6), (3, 2, 2, 3))
    dy = torch.randn_like(F.conv2d(x, w))
    dy_channels_last = dy.to(memory_format=torch.channels_last)
    for grad_output, limit, count in [(dy, None, 3)] * 3 + [
        (dy_channels_last, None, 5),
        (dy, 1 << 20, 8),
        (dy, None, 8),
    ]:
        with convlab.options(workspace_limit=limit):
            actual, reference = convlab.conv(x, w), F.conv2d(x, w)
        torch.testing.assert_close(
            *(torch.autograd.grad(y, (x, w), grad_output) for y in (actual, reference))
        )
        assert len(planned_problems) == count


@pytest.mark.parametrize("geometry", ["2d-strided", "transposed", "no-batch"])
@pytest.mark.parametrize("in_dims", [(0, None, None, 0), (None, 1, None, None), (1, 0, 0, None)])
def test_vmap_of_grad_matches_a_loop(geometry, in_dims):
    function, inputs = make_fused_function(geometry, "silu")
    gradient = func.grad_and_value(lambda *inputs: function(*inputs).square().sum(), argnums=(0, 1, 2, 3))
    samples = [[t if axis is None else t * k for t, axis in zip(inputs, in_dims)] for k in (1, -2, 0.5)]
    stacked = [
        tensors[0] if axis is None else torch.stack(tensors, axis)
        for tensors, axis in zip(zip(*samples), in_dims)
    ]
    gradients, values = func.vmap(gradient, in_dims)(*stacked)
    for index, sample in enumerate(samples):
        value = function(*sample).square().sum()
        torch.testing.assert_close(values[index], value)
        torch.testing.assert_close([g[index] for g in gradients], list(torch.autograd.grad(value, sample)))


@pytest.mark.parametrize("outer", [func.jacfwd, func.jacrev])
@pytest.mark.parametrize("inner", [func.jacfwd, func.jacrev])
def test_hessian_matches_pytorch_in_every_ad_mode(outer, inner):
    inputs = make_tensors((1, 2, 4), (2, 2, 2), requires_grad=False)

    def compute_hessian(convolve):
        return outer(inner(lambda x, w: convolve(x, w).sin().sum(), (0, 1)), (0, 1))(*inputs)

    torch.testing.assert_close(compute_hessian(convlab.conv), compute_hessian(F.conv1d))


def test_vjp_may_be_called_after_its_transform_exits():
    x, w, dy = make_tensors((2, 2, 5), (3, 2, 2), (2, 3, 4), requires_grad=False)
    torch.testing.assert_close(func.vjp(convlab.conv, x, w)[1](dy), func.vjp(F.conv1d, x, w)[1](dy))
