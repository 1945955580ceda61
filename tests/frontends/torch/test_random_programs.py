"""Seeded random programs over views and writes, run at several shapes and layouts.

The values are small whole numbers, so that every order of summing gives the same bits.
"""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.frontends.torch.comparing import assert_same_tensors
from tests.support.random_graphs import guarded

PROGRAMS = 12
LINES = 8
GREATEST = 256  # bfloat16 holds every whole number up to here
WIDE = ["float32", "float32", "float64"]
DTYPES = [*WIDE, "bool", "int8", "uint8", "int16", "int32", "int64", "float16", "bfloat16"]
SIZES = [2, 3, 3, 4, 5, 7, 8, 9, 16, 17, 33]
ARITHMETIC = [
    *("{a} + {b}", "{a} - {b}", "{a} * {b}", "{a} * {n}", "{a} // {n}", "{a} % -{n}", "{a} / 2"),
    *("{a} > {b}", "{a} == {n}", "{a} & {b}", "~{a}", "{a} >> {n}", "-{a}", "{a}.abs()"),
    *("{a}.add({b}, alpha={n})", "{a} * k", "k - {a}", "{a} + 0.5", "{a} * True", "{a}.relu()"),
    *("{a}.clamp(-{n}, {n})", "torch.where({a} > {n}, {a}, {b})", "{a}.maximum({b})", "{a}.sign()"),
    *("{a}.masked_fill({b} > 0, {n})", "{a}.to(torch.{dtype})", "{a} * {b}.shape[{axis}]"),
    *("{a}.clone()", "{a}.contiguous()", "torch.zeros_like({a})", "{a}.new_ones({b}.shape)"),
    "{a} + torch.arange({a}.shape[-1])",
]
REDUCTIONS = [
    *("{a}.sum({axis})", "{a}.sum()", "{a}.sum((0, -1), keepdim=True)", "{a}.any({axis})"),
    *("{a}.max({axis}, keepdim=True)[0]", "{a}.min({axis})[1]", "{a}.argmax()", "{a}.all()"),
    *("{a}.detach().amin({axis})", "{a}.cumsum({axis})", "{a}.sort({axis}, stable=True)[0]"),
    *("{a} @ {b}.mT", "{a}.mT @ {b}", "F.max_pool2d({a}, 2, {n}, 1)"),
    *("F.avg_pool2d({a}, 2, {n})", "F.conv2d({a}, {b}[..., :2, :2].sign(), None, {n}, 1)"),
]
VIEWS = [
    *("{a}[{key}]", "{a}[{key}]", "{a}[{key}]", "{a}.transpose(0, {axis})", "{a}.movedim(0, -1)"),
    *("{a}.reshape(-1)", "{a}.reshape({a}.shape[::-1])", "{a}.flatten(-2)", "{a}.detach()"),
    *("{a}.diagonal({n} - 2, 0, -1)", "{a}.unfold({axis}, 2, {n})", "{a}.chunk(2, {axis})[-1]"),
    *("{a}.expand(2, *{a}.shape)", "{a}.expand_as({b})", "{a}.squeeze({axis})"),
]
COPIES = [
    *("torch.cat([{a}, {b}], {axis})", "torch.stack([{a}, {b}], {axis})", "{a}.flip({axis})"),
    *("F.pad({a}, ({n}, -1))", "{a}.roll({n}, {axis})", "{a}.diff(dim={axis})", "{a}.tril()"),
    *("{a}.tile(2, 1)", "{a}.repeat_interleave(2, {axis})", "{a}[[0, -1, 0]]"),
    *("{a}[..., {b}.flatten()[:5].long().clamp(-2, 1)]", "{a}.gather({axis}, ({b} > 0).long())"),
    *("{a}.scatter_add({axis}, ({b} > 0).long(), {a})", "{a}.scatter({axis}, ({b} > 0).long(), 2)"),
]
STATEMENTS = [
    *("{a} += {b}", "{a} *= 2", "{a}[{key}] = {n}", "{a}[{key}] -= k", "{a}.clamp_(min={n})"),
    *("{a}[{key}] = {b}[{key}].clone()", "{a}[1:] = {a}[:-1].clone()", "{a}[{a} > {n}] = 0"),
    *("{a}[[0, -1]] = {n}", "{a}.copy_({b})", "{a}.zero_()", "{a}.diagonal().fill_({n})"),
    "{a}.index_add_(0, torch.tensor([1, 1]), {b}[:2].clone())",
]
PARTS = ["0", "-1", "1:", ":-1", "::2", "1::3", "1:3", ":", "None", "..."]


def tensor(rng, shape, dtype, layout):
    """Its last element lies just before a page that cannot be read."""
    order = list(range(len(shape)))
    if layout in ("reversed", "channels last"):
        order = order[::-1] if layout == "reversed" else order[:1] + order[2:] + order[1:2]
    strides, span = [0] * len(shape), 2 if layout == "spaced" else 1
    for axis in order[::-1]:
        if layout != "expanded" or axis != order[0]:
            strides[axis], span = span, span * max(shape[axis], 1) + (layout == "spaced")
    offset = 3 if layout in ("spaced", "offset") else 0
    last = offset + sum(max(size - 1, 0) * step for size, step in zip(shape, strides, strict=True))
    values = torch.from_numpy(rng.integers(-3 * dtype.is_signed, 4, last + 1)).to(dtype)
    memory = torch.frombuffer(guarded(values.view(torch.uint8).numpy()), dtype=dtype)
    return memory.as_strided(shape, strides, offset).detach()


def is_training(seed):
    return seed % 4 == 3


def arguments(seed, round):
    """The first two rounds have the same shapes."""
    choose, rng = random.Random(seed), np.random.default_rng([seed, round])
    rank = choose.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4, 4])
    sizes = [*SIZES[: 11 if rank < 3 else 7] * 3, 0, 1, 1]
    shape = random.Random(f"{seed} {max(round, 1)}").choices(sizes, k=rank)
    layouts = ["plain", "plain", "reversed", "channels last", "spaced", "offset", "expanded"]
    dtypes = [getattr(torch, choose.choice(WIDE if is_training(seed) else DTYPES)) for _ in "ab"]
    first = tensor(rng, shape, dtypes[0], choose.choice(layouts))
    shape = shape[choose.choice([0, 0, 0, 1, rank]) :]
    second = tensor(rng, shape, choose.choice(dtypes), choose.choice(layouts))
    if is_training(seed):
        first.requires_grad_()
        second.requires_grad_(choose.random() < 0.5)
    elif rank and choose.random() < 0.1:
        second = first[len(first) // 2 :]
    return first, second, round + 2


def _may_overlap(line, scope, target, source):
    """Eager does not define a write to elements that overlap each other, or what it reads."""
    written, read = scope[target], scope[source]
    is_shared = f" {source}" in line or f"({source})" in line
    if is_shared and written.untyped_storage() is read.untyped_storage():
        return True
    reach = 1
    for step, size in sorted(zip(written.stride(), written.shape, strict=True)):
        if size > 1 and step < reach:
            return True
        reach += (size - 1) * step
    return False


def _run(lines, given):
    """The variables, unless eager refuses a line or a value is too great to be exact."""
    scope = dict(zip(("v0", "v1", "k"), given, strict=True), torch=torch, F=F)
    for line, target, source in lines:
        try:
            if target and _may_overlap(line, scope, target, source):
                return None
            exec(line, scope)
        except (RuntimeError, TypeError, ValueError, IndexError):
            return None
        tensors = [x for x in scope.values() if isinstance(x, torch.Tensor)]
        floats = [x for x in tensors if x.is_floating_point()]
        if any(x.numel() > 20_000 for x in tensors):
            return None
        if not all(((x.abs() <= GREATEST) & (x * 16 % 1 == 0)).all() for x in floats):
            return None
    return scope


def program(seed):
    """Lines are drawn until enough of them have worked on the first arguments."""
    choose, lines, names = random.Random(-seed), [], ["v0", "v1"]
    while len(lines) < LINES:
        kind = choose.choice([ARITHMETIC, ARITHMETIC, REDUCTIONS, VIEWS, COPIES, STATEMENTS])
        a, b = choose.choice(names + names[-2:]), choose.choice(names)
        line = choose.choice(kind).format(
            a=a,
            b=b,
            n=choose.randint(1, 3),
            axis=choose.choice([0, -1, 1]),
            key=", ".join(choose.choices(PARTS, k=choose.randint(1, 2))),
            dtype=choose.choice(WIDE if is_training(seed) else [x for x in DTYPES if x != "uint8"]),
        )
        drawn = (line, a, b) if kind is STATEMENTS else (f"v{len(names)} = {line}", None, None)
        if _run([*lines, drawn], arguments(seed, 0)):
            lines.append(drawn)
            names += [] if kind is STATEMENTS else [f"v{len(names)}"]
    return lines, [*choose.choices(names, k=3), *names[-2:]]


def outcome(function, given):
    """The results, the arguments as they are left, and the gradients."""
    results, inputs = function(*given), given[:2]
    ends, leaves = ([x for x in side if x.requires_grad] for side in (results, inputs))
    rng = np.random.default_rng(0)
    weights = [torch.tensor(rng.integers(-2, 3, x.shape), dtype=x.dtype) for x in ends]
    gradients = ends and torch.autograd.grad(ends, leaves, weights, materialize_grads=True)
    return [*results, *inputs, *(x.clone(memory_format=torch.contiguous_format) for x in gradients)]


def check_program(seed):
    lines, returned = program(seed)
    body = [*(line for line, _, _ in lines), f"return {', '.join(returned)}"]
    source, scope = "\n    ".join(["def function(v0, v1, k):", *body]), {"torch": torch, "F": F}
    exec(source, scope)
    torch.compiler.reset()
    is_dynamic = seed % 3 == 2
    compiled = torch.compile(scope["function"], backend="fusewright", dynamic=is_dynamic)
    for round in range(4 if is_dynamic else 1):
        if not _run(lines, arguments(seed, round)):
            continue
        try:
            expected = outcome(scope["function"], arguments(seed, round))
        except RuntimeError:  # the program overwrites what its backward pass needs
            continue
        try:
            assert_same_tensors(outcome(compiled, arguments(seed, round)), expected, tolerance=0)
        except torch._dynamo.exc.TorchRuntimeError:  # Dynamo refuses it, as `bool >> 1`
            return
        except Exception as error:
            given = [(x.dtype, x.shape, x.stride()) for x in arguments(seed, round)[:2]]
            error.add_note(f"seed {seed}, round {round}, on {given}:\n{source}")
            raise


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_program(seed):
    check_program(seed)
