"""Makes fusewright the kernel compiler of an unmodified MindSpore."""

from fusewright.mindspore.environment import enable

__all__ = ["enable"]
