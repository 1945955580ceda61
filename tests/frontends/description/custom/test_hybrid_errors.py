import random
import re

import numpy as np
import pytest

import fusewright as fw
from fusewright.frontends.description import limits, read_description
from tests.support.hybrid_functions import described

X = np.zeros((4, 3), np.float32)


def with_body(body):
    lines = "".join(f"\n  {line}" for line in body.split("\n"))
    return f"def f(a):\n  c = output_tensor(a.shape, a.dtype){lines}\n  return c"


@pytest.mark.parametrize(
    "body, message",
    [
        ("for i in range(4):\n  c[i, 0] = a[i + 1, 0]", "line 4: the index reaches 4, outside"),
        ("c[0, -1] = 1", "line 3: the index reaches -1"),
        ("c[0, 0, 0] = 1", "rank 2 has 3 indices"),
        ("c[0] = 1", "only single elements"),
        ("c[0.5, 0] = 1", "expected an integer"),
        ("c[0, 0] = a", "expected a number, not a tensor"),
        ("c[0:2, 0] = 1", "Slice is not part of"),
        ("while True:\n  pass", "line 3: Python's While is not part of"),
        ("import os", "Import is not part of"),
        ("print(1)", "'print' is not a function"),
        ("a.fill(1)", "only the language's own functions"),
        ("x = a.__class__", "no attribute '__class__'"),
        ("for i in range(4):\n  t = i\nc[t, 0] = 1", "line 5: 't' is not defined here"),
        ("for i in range(4):\n  if a[i, 0]:\n    t = a[i]\n  c[i, 0] = t[1]", "line 6: 't' is set"),
        ("for i in range(4):\n  i = 2", "cannot assign to the loop variable"),
        ("for i in range(0, 4, 0):\n  pass", "step of 0"),
        ("for i in range(4):\n  return c", "cannot return from a loop"),
        ("t = allocate((int32(a[0, 0]),), 'int32')", "cannot depend on data"),
        ("t = allocate((1 << 30, 1 << 30), 'int32')", "more than 1,099,511,627,776 elements"),
        ("t = allocate((2,), 'text')", "'text' is not a data type"),
        ("assert len(a) == 5", "the assertion"),
        ("c[0, 0] = (1", "line 3: '(' was never closed"),
        ("c[0, 0] = " + "1 + " * 200 + "1", "nested more than"),
        ("c[0, 0] = " + "-" * 100_000 + "1", "nested too deeply"),
        ("t = (1, 1)\n" + "t = (t, t)\n" * 50, "more than 256 items"),
        ("c[0, 0] = 1\n" * 2000, "terms"),
        ("#" * limits.SOURCE_CHARACTERS, "longer than"),
    ],
    ids=lambda text: text[:25],
)
def test_faults_are_named(body, message):
    with pytest.raises(fw.FusewrightError, match=re.escape(message)):
        fw.build(described(with_body(body), [X], [X]))


@pytest.mark.parametrize(
    "attributes, message",
    [
        ({"func_type": "ir_builder"}, "'ir_builder' is not supported"),
        ({"func_type": "tvm_compute"}, "'tvm_compute' is not supported"),
        ({"autodiff": True}, "autodiff is not supported"),
        ({"func_name": "g"}, "defines no function 'g'"),
        ({"inplace_assign_output": "0"}, "pairs of numbers"),
        ({"inplace_assign_output": "0 1"}, "no output 0 or input 1"),
    ],
)
def test_attributes_are_checked(attributes, message):
    with pytest.raises(fw.FusewrightError, match=message):
        fw.build(described(with_body("pass"), [X], [X], **attributes))


@pytest.mark.parametrize("shape", ["n, n, n, n", "n * n * n * n, 1, 1, 1"])
def test_sizes_that_overflow_at_launch_are_refused(shape):
    source = f"""def f(a):
        n = len(a)
        t, c = allocate(({shape}), "int8"), output_tensor((1,), a.dtype)
        for i in range(n):
            t[i, 0, 0, 0] = 1
            c[0] = c[0] * 2 + t[i, 0, 0, 0]
        return c"""
    x = np.ones(1 << 16, np.float32)
    kernel = fw.build(described(source, [x], [x[:1]], dynamic=True))
    assert kernel(x[:3])[0] == 7
    with pytest.raises(fw.FusewrightError, match="too many elements"):
        kernel(x)


def test_nothing_of_a_description_is_run(tmp_path):
    marker, module = tmp_path / "ran", tmp_path / "module.py"
    module.write_text(touch := f"open({str(marker)!r}, 'w')")
    source = f"{touch}\n@{touch}\n{with_body('pass')}\n{touch}"
    description = described(source, [X], [X], imply_path=str(module))
    description["op_desc"][0]["impl_path"] = str(module)
    assert not fw.build(description)(X + 1)[0].any()
    assert not marker.exists()


SEED_TEXT = """def f(a, n=2):
  c = output_tensor(a.shape, a.dtype)
  s = 0
  for i, j in grid(a.shape):
    t = allocate((3, n), "int32")
    for k in range(j, len(a) - 1, 2):
      t[j, k % n] += int32(a[k, j]) // 3 if a[i, j] > 0.5 and k != i else ~k
    if a.dtype == "float32" or t[j][0] < 2:
      s, c[i, j] = max(s, 1.5) ** 2, a.shape[:1][i - 3] / exp(s)
  return c"""
STRANGERS = """None True 1e999 -1 0 () [] 'x' b'' 1j ... ** << @ not in is lambda \0 \ud800
    uint64 float16 bool sign popcount ceil_div min round isnan a[i] c[0,0]"""
WORDS = [
    *re.findall(r"\w+|\S", SEED_TEXT),
    *STRANGERS.split(),
    *map(str, (2**62, 2**63, 2**64 - 1, -(2**63), 10**400)),
]


def mutated(seed):
    rng, tokens = random.Random(seed), re.findall(r"\w+|\s+|\S", SEED_TEXT)
    for _ in range(rng.randint(1, 2)):
        k = rng.choice([k for k, token in enumerate(tokens) if token.strip()])
        alike = [word for word in WORDS if word[-1].isalnum() == tokens[k][-1].isalnum()]
        tokens[k] = rng.choice(alike if rng.random() < 0.8 else WORDS)
    return described("".join(tokens), [X], [X], dynamic=seed % 4 == 0)


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
def test_mutated_sources_are_read_or_refused():
    refused = 0
    for seed in range(1500):
        try:
            read_description(mutated(seed))
        except fw.FusewrightError:
            refused += 1
    assert 0 < refused < 1450
