"""The state spaces. `locate` gives an array of bytes, and a row of indices for each thread."""

import ctypes

import numpy as np

_NOBODY, _SEVERAL = -1, -2


class PtxFault(RuntimeError):
    """The code did what a GPU would not allow, or what has no defined result."""


def _bytes_at(offsets, size, limits):
    if ((offsets < 0) | (offsets + size > limits)).any():
        raise PtxFault("out of bounds")
    if (offsets % size).any():
        raise PtxFault("misaligned")
    return offsets[:, None] + np.arange(size)


class Global:
    """The host's own memory, within `ranges`. Alignment counts from the start of each."""

    def __init__(self, ranges):
        self.starts, self.sizes = np.array(
            sorted(x for x in ranges if x[1]) or [(0, 0)], np.int64
        ).T

    def locate(self, threads, addresses, size, is_write):
        which = np.searchsorted(self.starts, addresses, "right") - 1
        starts, low = self.starts[which], int(addresses.min())
        indices = _bytes_at(addresses - starts, size, self.sizes[which]) + (starts - low)[:, None]
        window = (ctypes.c_char * (int(indices.max()) + 1)).from_address(low)
        return np.frombuffer(window, np.uint8), indices


class Private:
    """A copy of some variables for each group of `group` threads."""

    def __init__(self, variables, threads, group):
        self.addresses, self.size, self.group = {}, 0, group
        for name, content in variables.items():
            self.addresses[name] = self.size
            self.size += len(content) + -len(content) % 16
        self.bytes = np.full(threads // group * self.size, 0xFF, np.uint8)

    def locate(self, threads, addresses, size, is_write):
        starts = threads // self.group * self.size
        return self.bytes, starts[:, None] + _bytes_at(addresses, size, self.size)


class Shared(Private):
    """Between two barriers, a byte that one thread writes is not for any other."""

    def __init__(self, variables, threads, group):
        super().__init__(variables, threads, group)
        self.writers, self.users = np.full((2, len(self.bytes)), _NOBODY, np.int32)

    def locate(self, threads, addresses, size, is_write):
        memory, indices = super().locate(threads, addresses, size, is_write)
        own, before = threads[:, None], self.users[indices]
        self.users[indices] = own
        is_common = (self.users[indices] != own) | ((before != _NOBODY) & (before != own))
        self.users[indices[is_common]] = _SEVERAL
        if is_write:
            self.writers[indices] = own
        if (is_common & (self.writers[indices] != _NOBODY)).any():
            raise PtxFault("race in shared memory")
        return memory, indices

    def synchronise(self, threads):
        blocks = np.unique(threads // self.group)
        for owners in (self.writers, self.users) if self.size else ():
            owners.reshape(-1, self.size)[blocks] = _NOBODY
