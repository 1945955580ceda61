"""Compiles MindSpore's hybrid language: loops over tensors, in Python's syntax.

The text is parsed and translated. Nothing of it is ever run as Python.
"""

from fusewright.frontends.description.hybrid.function import apply_function
from fusewright.frontends.description.hybrid.source import parse_function

__all__ = ["apply_function", "parse_function"]
