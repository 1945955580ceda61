"""The pipeline from a graph to code, for each target. Every front end comes through here."""

from fusewright.compiler.targets import compilation_of, compile_graph

__all__ = ["compilation_of", "compile_graph"]
