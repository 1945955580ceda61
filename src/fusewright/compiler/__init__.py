"""The pipeline from a graph to code, for each target. Every front end comes through here.

It is imported on first use, so that a restart that only looks into `repository` stays quick.
"""

from typing import TYPE_CHECKING

import lazy_loader  # type: ignore[import-untyped]

if TYPE_CHECKING:
    from fusewright.compiler.targets import compilation_of, compile_graph

__all__ = ["compilation_of", "compile_graph"]
__getattr__, __dir__, _ = lazy_loader.attach(__name__, submod_attrs={"targets": __all__})
