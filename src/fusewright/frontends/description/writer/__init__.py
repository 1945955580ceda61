"""Writes a graph as a version-2 description."""

from fusewright.frontends.description.writer.document import write_description

__all__ = ["write_description"]
