"""Parses a function's text, within limits."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass

from fusewright.errors import FusewrightError, GraphError
from fusewright.frontends.description import limits
from fusewright.frontends.description.schema import quoted
from fusewright.graph.printing import printable


class LocatedError(FusewrightError):
    """A fault that names its line already."""


@dataclass(frozen=True)
class Function:
    tree: ast.FunctionDef
    lines: list[str]

    @property
    def name(self) -> str:
        return printable(self.tree.name[:100])

    @property
    def parameters(self) -> list[str]:
        return [parameter.arg for parameter in self.tree.args.args]

    def fault(self, line: int, error: object) -> LocatedError:
        text = quoted(self.lines[line - 1].strip())
        return LocatedError(f"{self.name}, line {line}: {error}, in {text}")


def parse_function(text: str, name: str) -> Function:
    """What stands before the first `def` is ignored, and so is that line's indentation."""
    if len(text) > limits.SOURCE_CHARACTERS:
        raise GraphError(f"the source is longer than {limits.SOURCE_CHARACTERS:,} characters")
    lines = re.split(r"\r\n?|\n", text)
    first = next((k for k, line in enumerate(lines) if line.lstrip().startswith("def ")), None)
    if first is None:
        raise GraphError("the source defines no function")
    try:
        module = ast.parse("\n" * first + "\n".join(lines[first:]).lstrip())
    except SyntaxError as error:
        raise GraphError(f"line {error.lineno or 1}: {printable(error.msg)}") from None
    except (ValueError, RecursionError, MemoryError):
        raise GraphError("the source is not valid text, or is nested too deeply") from None
    functions = [x for x in module.body if isinstance(x, ast.FunctionDef) and name in ("", x.name)]
    if not functions:
        raise GraphError(f"the source defines no function {quoted(name)}")
    function = Function(functions[-1], lines)
    _check_size(function.tree)
    given = function.tree.args
    if given.vararg or given.kwarg or given.kwonlyargs or given.posonlyargs:
        raise function.fault(function.tree.lineno, "only plain parameters are supported")
    return function


def _check_size(tree: ast.AST) -> None:
    level, count = [tree], 0
    for _ in range(limits.SOURCE_NESTING):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
        count += sum(isinstance(node, ast.stmt | ast.expr) for node in level)
    if level:
        raise GraphError(f"the function is nested more than {limits.SOURCE_NESTING} deep")
    if count > limits.SOURCE_TERMS:
        raise GraphError(f"the function has more than {limits.SOURCE_TERMS:,} terms")
