"""The inputs of a region's graph: arrays that exist already, varying numbers and constants."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from fusewright.frontends.numpy import layout
from fusewright.frontends.numpy.graph_breaks import GraphBreak, NothingToCompile
from fusewright.frontends.numpy.scalars import Varying, compute
from fusewright.frontends.numpy.scopes import Scope
from fusewright.frontends.numpy.sizes import Sizes
from fusewright.frontends.numpy.storage import Borrowed
from fusewright.frontends.numpy.wrapper import WrapperCode
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Index, Shape, Size, coordinates, total
from fusewright.graph.nodes import Input, Node, constant, parameter, view
from fusewright.graph.primitives import Array

# A plan keeps the arrays that a function makes out of constants.
_LARGEST_CONSTANT_BYTES = 64 << 20
_LARGEST_COPIED = 2048  # elements of an array with gaps; finding its memory would take longer


class Feed(NamedTuple):
    """What goes into an input. A plan finds it in `source`, unless it is a constant."""

    value: Any
    source: str | None = None
    storage: Borrowed | None = None
    is_frozen: bool = False  # it is worth packing and folding once
    is_copy: bool = False


class Inputs:
    def __init__(self, root: Scope, sizes: Sizes, wrapper: WrapperCode) -> None:
        self.feeds: dict[Input, Feed] = {}
        self.borrowed: list[Borrowed] = []
        self.sites: dict[str, Hashable] = {}
        self._root, self._sizes, self._wrapper = root, sizes, wrapper
        self._numbers: dict[tuple[str, type], Input] = {}
        self._written: list[Borrowed] = []

    def _feed(self, feed: Feed, shape: Shape = ()) -> Input:
        node = parameter(shape, DType.of(np.result_type(feed.value)))
        self.feeds[node] = feed
        return node

    def number(self, number: Varying, carrier: type) -> Input:
        """It is one input of each type, however often it is used."""
        key = number.source, carrier
        if key not in self._numbers:
            is_ready = carrier is type(number.value) or isinstance(number.value, float)
            if not is_ready or not issubclass(carrier, float):
                number = compute(carrier, number)
            self._numbers[key] = self._feed(Feed(number.value, number.source))
        return self._numbers[key]

    def constant(self, array: Array) -> Node:
        if array.nbytes > _LARGEST_CONSTANT_BYTES:
            raise NothingToCompile("it makes a large array out of constants")
        if array.size <= 1:
            return constant(array.item() if array.size else 0, DType.of(array.dtype), array.shape)
        return self._feed(Feed(array.copy("C")), array.shape)

    def borrow(self, array: Array, source: str, is_frozen: bool) -> Borrowed:
        """A storage over the array's own memory, whatever its strides."""
        wrapper, site = self._wrapper, self.sites[source]
        if not array.size:
            wrapper.require(f"not {source}.size")
            raise NothingToCompile("an array is empty")
        if any(step % array.itemsize for step in array.strides):
            wrapper.require(f"{source}.strides == {array.strides}")
            raise GraphBreak("an array's strides are no whole elements")
        order = layout.memory_order(array.shape, array.strides)
        shape = tuple(
            length
            if is_frozen
            else self._sizes.dimension(length, (site, array.ndim, k), f"{source}.shape[{k}]")
            for k, length in ((k, array.shape[k]) for k in order)
        )
        node = parameter(shape, DType.of(array.dtype))
        storage = Borrowed(self._root, node, array, order, source)
        if storage.port is not None:
            self.feeds[node] = Feed(storage.memory, storage.memory_source, storage, is_frozen)
        elif isinstance(node.size, int) and node.size <= _LARGEST_COPIED and not is_frozen:
            wrapper.require(f"{source}.strides == {array.strides}")
            copy = wrapper.call(np.ascontiguousarray, storage.memory_source)
            self.feeds[node] = Feed(
                np.ascontiguousarray(storage.memory), copy, storage, is_copy=True
            )
        else:
            storage.initial = self._root.contents[storage] = self._with_gaps(storage, site)
        self.borrowed.append(storage)
        for written in self._written:
            self._refuse_overlap(written, storage)
        return storage

    def _with_gaps(self, storage: Borrowed, site: Hashable) -> Node:
        wrapper, sizes, memory = self._wrapper, self._sizes, storage.memory
        name, shape = wrapper.assign(storage.memory_source), storage.anchor.shape
        self.guard(storage)
        span, whole = wrapper.assign(wrapper.call(layout.span, name)), layout.span(memory)
        offsets: list[Index] = []
        for axis, (i, size) in enumerate(zip(coordinates(shape), shape, strict=True)):
            if sizes.at_most(size, 1):
                continue
            step = memory.strides[axis] // memory.itemsize
            unit = memory.itemsize if step >= 0 else -memory.itemsize
            source = f"{name}.strides[{axis}] // {unit}"
            distance: Size = abs(step)
            if abs(step) > 1:
                distance = sizes.dimension(abs(step), (site, "stride", axis), source)
            wrapper.require(f"{name}.strides[{axis}] == ({sizes.spell(distance)}) * {unit}")
            offsets.append((i if step > 0 else size - 1 - i) * distance)
        length = sizes.dimension(whole.size, (site, "span"), f"{span}.size")
        return view(self._feed(Feed(whole, span, storage), (length,)), shape, [total(offsets)])

    def guard(self, storage: Borrowed) -> None:
        """For an array whose type and shape no kernel checks."""
        wrapper, name = self._wrapper, storage.source
        shape = [storage.anchor.shape[k] for k in layout.inverse(storage.order)]
        lengths = "".join(f"{self._sizes.spell(size)}, " for size in shape)
        wrapper.require(f"{name}.dtype == {wrapper.constant(storage.array.dtype)}")
        wrapper.require(f"{name}.shape == ({lengths})")

    def prepare_to_write(self, storage: Borrowed) -> None:
        """Each storage is modelled apart, so one that is written must share no memory."""
        if storage in self._written:
            return
        if storage.array.__array_interface__["data"][1]:  # `flags` may warn
            self._wrapper.require(f"{storage.source}.__array_interface__['data'][1]")
            raise NothingToCompile("the array is read-only")
        if layout.overlaps_itself(storage.memory):
            raise NothingToCompile("an array overlaps itself")
        for other in self.borrowed:
            self._refuse_overlap(storage, other)
        self._written.append(storage)

    def _refuse_overlap(self, a: Borrowed, b: Borrowed) -> None:
        if a is not b and np.may_share_memory(a.memory, b.memory):
            self._wrapper.require(self._wrapper.call(np.may_share_memory, a.source, b.source))
            raise NothingToCompile("an array that is written may share memory with another")
