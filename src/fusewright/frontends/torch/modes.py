"""The state of a thread that changes what a graph computes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

from fusewright.frontends.torch.tensors import TARGETS


@dataclass(frozen=True)
class Modes:
    is_grad_enabled: bool
    autocast: dict[str, torch.dtype]  # by device type, where it is on

    @staticmethod
    def now(is_grad_enabled: bool) -> Modes:
        devices = filter(torch.is_autocast_enabled, TARGETS)
        return Modes(is_grad_enabled, {x: torch.get_autocast_dtype(x) for x in devices})

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.is_grad_enabled))
            for device in TARGETS:
                dtype = self.autocast.get(device)
                if dtype or torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
            yield
