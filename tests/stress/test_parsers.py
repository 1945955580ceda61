"""Whatever a record, a repository or a dim holds, it is used or raises FusewrightError."""

import copy
import json
import random
import resource
from contextlib import suppress

import numpy as np
import pytest

import fusewright as fw
from fusewright.frontends.description import limits, read_description
from fusewright.frontends.description.table import OPERATORS
from tests.stress.strain import SCALE, X, in_own_process, scaled_sums
from tests.support.describing import Writer

ODD = [None, True, 0, -1, 2, 2**63, 10**400, 1e308, 5e-324, float("nan"), "", " ", "\0", "\ud800"]
ODD += ["é", "٣", "9" * 5000, "[[", "[[1]]", "0 0 4 2", "1 1 1 1", "32 4", "all", "1,x", "dynamic"]
ODD += ["optional", "listListInt", "listStr", "bool", "x", "y", [], [[]], [""], [1], {}, {"a": {}}]


def places(value):
    keys = value if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def mutated(document, rng):
    """As JSON, with values replaced, moved or dropped, and now and then with damaged bytes."""
    document = copy.deepcopy(document)
    for _ in range(rng.randint(1, 3)):
        if found := list(places(document)):
            (holder, key), (other, its_key) = rng.choices(found, k=2)
            holder[key] = copy.deepcopy(rng.choice(ODD) if rng.random() < 0.8 else other[its_key])
            if rng.random() < 0.15:
                del holder[key]
    text = bytearray(json.dumps(document).encode())
    if rng.random() < 0.1:
        start = rng.randrange(len(text))
        text[start : start + rng.choice([0, 1, 10, 10**6])] = rng.randbytes(rng.randrange(3))
    return bytes(text)


def count_accepted(attempt, count):
    accepted = 0
    for seed in range(count):
        with suppress(fw.FusewrightError):
            attempt(random.Random(seed))
            accepted += 1
    print(accepted, "of", count)
    assert 0 < accepted < count


def test_records(monkeypatch):
    def arguments(*names):
        return [
            {"name": x, "paramType": "required", "dtype": ["float"], "format": ["ND"]}
            for x in names
        ]

    attributes = [
        {"name": "a", "type": "int", "value": "1,2", "paramType": "required"},
        {"name": "b", "type": "listListInt", "paramType": "optional", "defaultValue": "[[1]]"},
    ]
    record = {"op_name": "Own", "imply_type": "AKG", "processor": "cpu", "attr": attributes}
    record |= {"inputs": arguments("x"), "outputs": arguments("y")}
    tabled = record | {"dtype_format": [[["float32", ""], ["", "DefaultFormat"]]]}
    monkeypatch.setattr("fusewright.frontends.description.registered.OPERATORS", own := {})

    def attempt(rng):
        own.clear()
        text = (
            mutated(rng.choice([record, tabled]), rng) if rng.random() < 0.97 else rng.choice(ODD)
        )
        name = fw.register_op(text, lambda *inputs, **_: inputs[0]).name
        monkeypatch.setitem(OPERATORS, "Own", own[name])
        d = Writer()
        read_description(d.finish(d.op("Own", d.input([4]), a=rng.choice([1, rng.choice(ODD)]))))

    count_accepted(attempt, 2000 * SCALE)


def test_repositories(monkeypatch, tmp_path):
    monkeypatch.setenv("MS_GRAPH_KERNEL_TILING", str(path := tmp_path / "tilings.json"))
    description = scaled_sums(3)
    fw.tune(description, seconds=0)
    document = json.loads(path.read_text())
    ((leaf,),) = [dtypes.values() for shapes in document.values() for dtypes in shapes.values()]
    attrs = {"dim": "0 0 4 2", "bind_block": "2", "bind_thread": 32}
    leaf |= attrs | {"metadata": {"attrs": attrs}}
    next(iter(document.values()))["metadata"] = {"attrs": attrs}

    def attempt(rng):
        path.write_bytes(mutated(document, rng))
        if rng.random() < 0.05:
            fw.tune(description, seconds=0)
        kernel = fw.build(description, target="cpu" if rng.random() < 0.9 else "cuda-sim")
        assert np.array_equal(kernel(X)[0], X.sum(1) * 3)

    count_accepted(attempt, 300 * SCALE)


def test_dims():
    def attempt(rng):
        sizes = [0, 1, 1, 2, 3, 4, 8, 12, 16, 2**31 - 1, 10**18 - 1]
        words = [
            x
            for axis in rng.sample([0, 1], rng.randint(1, 2))
            for x in (0, axis, *rng.choices(sizes, k=2))
        ]
        if rng.random() < 0.4:
            words[rng.randrange(len(words))] = rng.choice(ODD)
        dim = (
            rng.choice(" \n\u2003,").join(map(str, words))
            if rng.random() < 0.9
            else rng.choice(ODD)
        )
        attrs = rng.choice([dict, json.dumps])({"dim": dim})
        assert np.array_equal(fw.build(rng.choice(descriptions), attrs)(X)[0], X.sum(1))

    d = Writer()
    dynamic = d.finish(d.op("ReduceSum", d.input(["n", "m"]), shape=["n"], axis=[1]))
    descriptions = scaled_sums(1), dynamic
    count_accepted(attempt, 300 * SCALE)


def exceed_the_limits():
    def filled(key, item):
        items = b",".join([item] * (limits.FILE_BYTES // (len(item) + 1) - 10))
        return b'{"%s":[%s]}' % (key, items)

    used = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for key, item in [(b"op_desc", b'{"name":"Neg"}'), (b"other", b"[[[[[[[[]]]]]]]]")]:
        text = filled(key, item)
        for read in (fw.build, lambda text: fw.register_op(text, abs)):
            with pytest.raises(fw.FusewrightError, match="more than"):
                read(text)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - used >> 10)


def test_what_exceeds_a_limit_is_refused_before_it_fills_memory(tmp_path):
    assert int(*in_own_process(exceed_the_limits, tmp_path)) < 256  # MiB
