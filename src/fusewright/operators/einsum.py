"""Einstein sums of any number of operands."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Sequence

from fusewright.errors import GraphError
from fusewright.graph.index import coordinates, estimate, volume
from fusewright.graph.nodes import Node, view
from fusewright.graph.reductions import reduce
from fusewright.operators.products import Labels, labelled_product

Term = tuple[Node, Labels]


def read_equation(equation: str, ranks: Sequence[int]) -> tuple[list[Labels], Labels]:
    """The labels of each operand and of the result. Those under an ellipsis are negative ints."""

    def labels(text: str, rank: int) -> list[Hashable]:
        before, dots, after = text.partition("...")
        hidden = rank - len(before + after)
        if not all(map(str.isalpha, before + after)) or hidden < 0 or (hidden and not dots):
            raise GraphError(f"the subscripts {text!r} do not fit {rank} dimensions")
        return [*before, *range(-hidden, 0), *after]

    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if len(texts := inputs.split(",")) != len(ranks):
        raise GraphError(f"{equation!r} does not take {len(ranks)} operands")
    operands: list[Labels] = [*map(labels, texts, ranks)]
    counts = Counter(itertools.chain(*operands))
    if not arrow:
        output = "..." + "".join(sorted(n for n in counts if isinstance(n, str) and counts[n] == 1))
    hidden = sum(isinstance(label, int) for label in counts) * ("..." in output)
    kept = labels(output, len(output.replace("...", "")) + hidden)
    if len(set(kept)) < len(kept) or not counts.keys() >= set(kept):
        raise GraphError(f"the result of {equation!r} repeats a subscript, or has a new one")
    return operands, kept


def einsum(operands: Sequence[Term], kept: Labels) -> Node:
    """Sums over the labels that are not kept, multiplying the cheapest pair first.

    A label has one size, or else 1, which broadcasts. For halves a product is float32.
    """
    sizes = {label: 1 for _, labels in operands for label in labels} | {
        label: size
        for x, labels in operands
        for label, size in zip(labels, x.shape, strict=True)
        if size != 1
    }

    def arranged(term: Term, order: Labels) -> Term:
        """A label that occurs twice gives a diagonal, and one left out has a single element."""
        x, labels = term
        at = dict(zip(order, coordinates([sizes[label] for label in order]), strict=True))
        position = [0 if n == 1 else at[label] for label, n in zip(labels, x.shape, strict=True)]
        return view(x, [sizes[label] for label in order], position), order

    def work(pair: Sequence[int]) -> int:
        return estimate(volume(sizes[label] for label in {x for k in pair for x in terms[k][1]}))

    terms = [arranged(term, list(dict.fromkeys(term[1]))) for term in operands]
    while len(terms) > 1:
        i, j = min(itertools.combinations(range(len(terms)), 2), key=work)
        rest = [term for k, term in enumerate(terms) if k not in (i, j)]
        needed = dict.fromkeys([*kept, *(label for _, labels in rest for label in labels)])
        labels = [label for label in needed if label in terms[i][1] or label in terms[j][1]]
        terms = [*rest, (labelled_product(*terms[i], *terms[j], labels), labels)]
    x, order = arranged(terms[0], list(dict.fromkeys([*kept, *terms[0][1]])))
    return reduce("add", x, range(len(kept), len(order))) if len(order) > len(kept) else x
