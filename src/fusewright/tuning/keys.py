"""Where a description's entries lie in a repository. Stored files rely on these never changing."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Iterable

from fusewright.compiler.repository import Keys
from fusewright.frontends.description.schema import Document, Step, Tensor


def keys_of(document: Document) -> Keys:
    """AKG's three keys leave out axes and constants. The structure covers all but names."""
    numbers = {tensor.tensor_name: k for k, tensor in enumerate(document.inputs)}
    counter = itertools.count(len(document.inputs))

    def described(tensors: Iterable[Tensor]) -> list[object]:
        return [
            [numbers.get(x.tensor_name), x.shape, x.data_type, x.format, x.value, x.symbolic_shape]
            for x in tensors
        ]

    terms = [] if document.input_desc is None else [str(len(document.input_desc))]
    structure = [described(document.inputs)]
    for step in document.steps:
        results = {tensor.tensor_name: next(counter) for tensor in step.output_desc}
        terms.append(_term(step, min(results.values(), default=0), numbers))
        operands = described(step.inputs)
        numbers |= results
        structure.append([step.name, operands, described(step.output_desc), step.attributes])
    structure.append(described(document.output_desc))
    structure.append([document.symbol_calc_expr or None, document.dynamic_input_index or None])
    outputs = [numbers[x.tensor_name] for x in document.output_desc if x.tensor_name in numbers]

    ports = [*document.inputs, *document.output_desc]
    is_batched = any(step.name == "BatchMatMul" for step in document.steps)
    shapes = _runs("_".join(map(str, tensor.shape)) for tensor in ports)
    return Keys(
        ".".join([*terms, _run_together(outputs)]),
        "any_shape" if is_batched and document.process != "aicore" else shapes,
        _runs(tensor.data_type for tensor in ports),
        hashlib.sha256(json.dumps(structure, sort_keys=True).encode()).hexdigest()[:32],
    )


def _term(step: Step, own: int, numbers: dict[str, int]) -> str:
    firsts = [group[0] for group in step.input_desc or () if group and group[0].value is None]
    distances = [own - numbers[x.tensor_name] for x in firsts if x.tensor_name in numbers]
    flags = ("transpose_a", "transpose_b") if "MatMul" in step.name else ()
    suffix = "".join(f"_{bool(step.attributes.get(flag)):d}" for flag in flags)
    return step.name + _run_together(distances) + suffix


def _run_together(numbers: list[int]) -> str:
    return "".join(map(str, sorted(numbers)))


def _runs(entries: Iterable[str]) -> str:
    """Each repeat of an entry is a dash."""
    return ".".join(x + "-" * (len(list(run)) - 1) for x, run in itertools.groupby(entries))
