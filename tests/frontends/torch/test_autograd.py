"""Autograd behaves as in eager: what it visits, frees and can differentiate again."""

import gc
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

from tests.frontends.torch.comparing import compiled

PROGRAMS = 8
LINES = [
    *("{a} * {b}", "{a} + {b}", "{a}.tanh()", "{a} @ {b} / 4", "{a}.t()", "{a}.softmax(0)"),
    *(
        "{a} * {b}.detach()",
        "{a}.round() + {b}",
        "({a} - {a}.detach()).log()",
        "{a}[1].expand(4, 4)",
    ),
    *("{a}.clone().mul_({b})", "F.layer_norm({a}, (4,), {b}[0])", "exact({a}, {b})"),
    *("torch.cat([{a}, {b}])[2:6]", "torch.where({a} > 0, {a}, {b})", "Through.apply({a})"),
]


class Through(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sign()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def exact(a, b):
    with torch.autocast("cpu", enabled=False):
        return a.float() @ b.float() / 4


def program(choose):
    names, lines = ["v0", "v1", "v2", "v3"], []
    for k in range(4, 10):
        line = choose.choice(LINES).format(a=choose.choice(names), b=choose.choice(names[-3:]))
        lines.append(f"v{k} = {line}")
        if ".log()" not in line:  # Its infinite slope must not reach the others as a NaN.
            names.append(f"v{k}")
    returned = ", ".join(f"v{k}" for k in [*choose.sample(range(4, 9), 2), 9])
    source = "\n    ".join(["def function(v0, v1, v2, v3):", *lines, f"return {returned}"])
    scope = {"torch": torch, "F": F, "exact": exact, "Through": Through}
    exec(source, scope)
    return scope["function"], source


def session(function, seed):
    """All that a user sees of one forward pass and a few backward ones."""
    choose, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    leaves = [torch.randn(4, 4, generator=generator).requires_grad_() for _ in range(4)]
    inputs, hooked, seen = [leaves[0] * 1, *leaves[1:]], [], []
    for k, x in enumerate(inputs):
        x.register_hook(lambda gradient, k=k: hooked.append((k, gradient is None)))
    with torch.autocast("cpu", torch.bfloat16, enabled=seed % 4 == 3):
        outputs = [x for x in function(*inputs) if x.requires_grad and x.isfinite().all()]
    for k, x in enumerate(outputs, len(inputs)):
        x.register_hook(lambda gradient, k=k: hooked.append((k, gradient is None)))
    orders = choose.choices([1, 1, 2], k=3 if outputs else 0)
    for left, order in enumerate(orders, 1 - len(orders)):
        used = choose.sample(outputs, choose.randint(1, len(outputs)))
        loss = sum(x.float().sin().sum() for x in used)
        keeps = order == 2 or left < 0
        gradients = grad(loss, leaves + outputs, None, keeps, order == 2, allow_unused=True)
        seen.append((gradients, sorted(hooked)))
        if order == 2:
            penalty = sum((x * x).sum() for x in gradients if x is not None)
            seen.append(grad(penalty, leaves, retain_graph=True, materialize_grads=True))
        hooked.clear()
    return outputs, seen


def check_program(seed):
    function, source = program(random.Random(-seed))
    torch.compiler.reset()
    tolerance = 0.1 if seed % 4 == 3 else 1e-3
    got, expected = session(compiled(function), seed), session(function, seed)
    torch.testing.assert_close(
        got, expected, rtol=tolerance, atol=tolerance, msg=lambda text: f"{text}\n{source}"
    )


@pytest.mark.parametrize("seed", [*range(PROGRAMS), 133])
def test_program(seed):
    check_program(seed)


def test_outputs_that_share_nothing_can_go_backward_one_after_the_other():
    a, b = (torch.rand(3, requires_grad=True) for _ in "ab")
    first, second = compiled(lambda: (a.exp(), b.sin()))()
    first.sum().backward()
    assert b.grad is None
    second.sum().backward()
    torch.testing.assert_close((a.grad, b.grad), (a.exp(), b.cos()))
    with pytest.raises(RuntimeError, match="a second time"):
        first.sum().backward()


def test_a_gradient_keeps_the_precision_of_its_forward_operator():
    x = torch.ones(1, 1, requires_grad=True)
    with torch.autocast("cpu", torch.float16):
        y = compiled(exact)(x, torch.tensor([[4e5]]))
    assert grad(y, x)[0].item() == 1e5


def test_a_hessian_and_a_third_derivative():
    def function(x):
        return (x.sin() * x.flip(0)).sum()

    def derivatives(f):
        x = torch.linspace(0, 1, 3).requires_grad_()
        y = f(x)
        for _ in range(3):
            (y,) = grad(y.sum(), x, create_graph=True)
        return y, torch.autograd.functional.hessian(f, x, vectorize=True)

    torch.testing.assert_close(derivatives(compiled(function)), derivatives(function))


NOISES = [
    nn.Dropout(),
    nn.Dropout2d(),
    lambda x: x * torch.randn_like(x).uniform_(),
    lambda x: F.rrelu(-x, training=True) + F.rrelu(-x, training=True, inplace=True) + F.rrelu(-x),
    lambda x: len(torch.rand_like(x)) * len(F.dropout(x)) * F.dropout(x) * torch.rand_like(x),
    lambda x: F.dropout(x, 1.0) + F.dropout(x, 0.0) * F.dropout(torch.ones_like(x)),
    lambda x: checkpoint(lambda x: F.dropout(x) * torch.rand_like(x), x, use_reentrant=False),
]


@pytest.mark.parametrize("noise", NOISES)
def test_a_second_derivative_sees_the_numbers_that_were_drawn(noise):
    x = torch.rand(4, 5, 2, 2).add(1).requires_grad_()
    y = compiled(lambda x: noise(x**3), strict=False)(x)
    (slope,) = grad(y.sum(), x, create_graph=True)
    torch.testing.assert_close((slope, grad(slope.sum(), x)[0]), (3 * y / x, 6 * y / x**2))


def test_a_second_derivative_does_not_write_buffers_again():
    def penalty(prepare):
        torch.manual_seed(0)
        model = nn.Sequential(nn.utils.spectral_norm(nn.Linear(3, 4)), nn.BatchNorm1d(4), nn.Tanh())
        x = torch.randn(5, 3, requires_grad=True)
        (slope,) = grad(prepare(model)(x).sum(), x, create_graph=True)
        return grad(slope.square().sum(), [*model.parameters()]), model.state_dict()

    torch.testing.assert_close(penalty(compiled), penalty(lambda x: x), rtol=1e-3, atol=1e-4)


def test_a_seed_gives_the_same_mask_after_a_second_derivative():
    def function(x):
        y = x.sin()  # It ends a piece, so the mask is drawn in another.
        return y, F.dropout(y * 2)

    fast, x, results = compiled(function), torch.rand(99, requires_grad=True), []
    for _ in range(2):
        torch.manual_seed(1)
        results.append(fast(x))
        grad(results[-1][0].sum(), x, create_graph=True)
    torch.testing.assert_close(*results)


def test_a_checkpoint_that_runs_in_pytorch_keeps_its_mask():
    def function(x, bytes):
        bytes.unfold(0, 2, 2).zero_()  # This leaves the graph to PyTorch.
        return checkpoint(F.dropout, x, use_reentrant=False)

    x = torch.ones(99, requires_grad=True)
    y = compiled(function, strict=False)(x, torch.ones(5))
    torch.testing.assert_close(grad(y.sum(), x)[0], y)


@pytest.mark.parametrize("is_counted", [True, False])
def test_a_second_derivative_after_an_input_was_overwritten_is_refused(is_counted):
    x, shift = torch.randn(3, requires_grad=True), torch.randn(3)
    y = compiled(lambda x, shift: (x + shift).tanh())(x, shift)
    (shift if is_counted else shift.data).zero_()
    torch.testing.assert_close(grad(y.sum(), x, retain_graph=True)[0], 1 - y * y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        grad(y.sum(), x, create_graph=True)


def test_a_checkpoint_around_a_compiled_function():
    fast, x = compiled(lambda x: x.sin().exp()), torch.randn(3, requires_grad=True)
    y = checkpoint(fast, checkpoint(fast, x, use_reentrant=False), use_reentrant=False)
    torch.testing.assert_close(grad(y.sum(), x), grad(x.sin().exp().sin().exp().sum(), x))


@pytest.mark.parametrize("goes_backward", [False, True])
def test_nothing_outlives_its_graph(goes_backward):
    fast, leaf = compiled(lambda x: (x.exp(), x.tanh())), torch.randn(3, requires_grad=True)
    fast(leaf * 1)
    gc.disable()
    try:
        x = leaf * 1
        memory = weakref.ref(x.untyped_storage())
        x += fast(x)[0]
        loss = x.sum()
        del x
        if goes_backward:
            loss.backward()
        else:
            del loss
        assert memory() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_sparse_gradients(kind):
    table, tokens = kind(9, 4, sparse=True), torch.tensor([[1, 5], [5, 0]])

    def function(tokens):
        return table(tokens).sin().sum()

    fast = compiled(function, strict=False)
    torch.testing.assert_close(*(grad(f(tokens), table.weight) for f in (fast, function)))


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        return a * 2, b * 3

    @staticmethod
    def backward(ctx, first, second):
        return first * 2, second * 3 + 1


def test_a_custom_backward_gets_zeros_for_an_unused_output():
    a, b = (torch.ones(1, requires_grad=True) for _ in "ab")
    assert torch.cat(grad(compiled(lambda: Pair.apply(a, b))()[0], (a, b))).tolist() == [2, 1]


def test_a_view_that_was_made_without_gradients_passes_none_on():
    def function(x):
        with torch.no_grad():
            view = x[1:]
        return view, x * 2

    x = torch.ones(3, requires_grad=True)
    assert grad(sum(y.sum() for y in compiled(function)(x)), x)[0].tolist() == [2, 2, 2]


def test_a_second_derivative_uses_the_attention_that_the_forward_pass_chose():
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    def curvature(function):
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            y = function(x)
        return grad(grad(y.sum(), x, create_graph=True)[0].square().sum(), x)

    x = torch.randn(1, 1, 3, 4, requires_grad=True)
    torch.testing.assert_close(curvature(compiled(attend)), curvature(attend))


def test_compiled_autograd():
    a, b = (torch.rand(2, requires_grad=True) for _ in "ab")
    first, _ = compiled(lambda: (a.sin(), a * b))()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="fusewright")):
        first.sum().backward()
    torch.testing.assert_close((a.grad, b.grad), (a.cos(), None))


def test_regions_that_the_user_marks():
    region, x = torch.compiler.nested_compile_region(lambda x: x.sin()), torch.rand(3)
    y = compiled(lambda x: region(region(x)))(x.requires_grad_())
    torch.testing.assert_close(grad(y.sum(), x), grad(x.sin().sin().sum(), x))


@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients_pass_through_the_tensors_that_the_caller_holds(dynamic):
    layer, stored = nn.Linear(3, 3), []
    layer.register_forward_hook(lambda _, __, output: stored.append(output))

    def function(x, slope):
        with torch.autocast("cpu"):
            hidden = F.leaky_relu_(layer(x.relu_()), slope)
            return (hidden @ layer.weight).float().square().sum()

    def seen(call):
        x = leaf * 1
        loss = call(x, 0.5)
        stored[-1].register_hook(lambda gradient: gradient * 3)
        return grad(loss, [stored[-1], x, leaf])

    leaf = torch.randn(2, 3, requires_grad=True)
    torch.testing.assert_close(
        seen(compiled(function, dynamic)), seen(function), rtol=0.05, atol=0.05
    )


def test_grad_cam():
    layers = nn.Conv2d(1, 3, 3), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(12, 2)
    model, x, stored = nn.Sequential(*layers), torch.randn(2, 1, 4, 4), []
    model[0].register_forward_hook(lambda _, __, output: stored.append(output))

    def heat(call):
        scores = call(x)
        stored[-1].retain_grad()
        scores[:, 0].sum().backward()
        return stored[-1], stored[-1].grad

    torch.testing.assert_close(heat(compiled(model)), heat(model))


def test_a_hook_on_an_unused_output_is_not_called():
    x, called = torch.rand(3, requires_grad=True), []
    used, unused = compiled(lambda x: (x.sin(), x.cos()))(x)
    unused.register_hook(called.append)
    used.sum().backward()
    assert not called


def hooks_its_result(x):
    y = x * 2
    y.register_hook(lambda gradient: gradient * 5)
    return y, (y * y).sum()


def checkpoints_its_results(x):
    return checkpoint(lambda x: (y := x.sin(), (y * y).sum()), x, use_reentrant=False)


@pytest.mark.parametrize("function", [hooks_its_result, checkpoints_its_results])
def test_gradients_of_results_where_the_graph_cannot_be_cut(function):
    def gradients(call):
        y, total = call(x)
        return grad(total + y.sum(), (x, y))

    x = torch.randn(4, requires_grad=True)
    torch.testing.assert_close(gradients(compiled(function, strict=False)), gradients(function))


@pytest.mark.parametrize("kind", [nn.Parameter, torch.Tensor.requires_grad_])
def test_an_input_that_is_overwritten_between_the_passes(kind):
    def gradients(prepare):
        weight = kind(torch.ones(4))
        y = prepare(lambda x: (x * weight).tanh() * x)(x)
        weight.data.mul_(2)
        return grad(y.sum(), (x, weight))

    x = torch.randn(4, requires_grad=True)
    torch.testing.assert_close(gradients(compiled), gradients(lambda x: x))


def test_a_result_after_a_context_is_cut_off():
    def function(x):
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            y = F.scaled_dot_product_attention(x, x, x)
        y = torch.vmap(torch.sin)(y) * 2
        return y, y.square().sum()

    def gradients(call):
        y, loss = call(x)
        return grad(loss, (x, y))

    x = torch.randn(2, 1, 3, 4, requires_grad=True)
    torch.testing.assert_close(gradients(compiled(function)), gradients(function))
