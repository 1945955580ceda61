"""The settings that change what a graph computes, kept for when it is run or traced again."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch.nn import attention

from fusewright.frontends.torch.tensors import TARGETS


@dataclass(frozen=True)
class Modes:
    is_grad_enabled: bool
    autocast: dict[str, torch.dtype]  # by device type, where it is on
    default_dtype: torch.dtype
    attention: list[str]  # the forms of it that are allowed, the preferred one first

    @staticmethod
    def now(is_grad_enabled: bool) -> Modes:
        devices = filter(torch.is_autocast_enabled, TARGETS)
        autocast = {x: torch.get_autocast_dtype(x) for x in devices}
        forms = [x.name for x in attention._cur_sdpa_kernel_backends(with_priority=True)]
        return Modes(is_grad_enabled, autocast, torch.get_default_dtype(), forms)

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.is_grad_enabled))
            now = Modes.now(self.is_grad_enabled)
            if now.default_dtype != self.default_dtype:
                stack.callback(torch.set_default_dtype, now.default_dtype)
                torch.set_default_dtype(self.default_dtype)
            if now.attention != self.attention:
                forms = [getattr(attention.SDPBackend, name) for name in self.attention]
                stack.enter_context(attention.sdpa_kernel(forms, set_priority=True))
            for device in TARGETS:
                dtype = self.autocast.get(device)
                if dtype or torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
            yield
