"""The back end of `torch.compile`. Importing this package imports PyTorch."""

from fusewright.frontends.torch.backend import compile_fx
from fusewright.frontends.torch.report import Report, explain

__all__ = ["Report", "compile_fx", "explain"]
