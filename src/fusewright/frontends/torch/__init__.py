"""The back end of `torch.compile`. Importing this package imports PyTorch."""

from fusewright.system.collector import collector_paused

with collector_paused():
    from fusewright.frontends.torch.backend import compile_fx
    from fusewright.frontends.torch.report import explain

__all__ = ["compile_fx", "explain"]
