"""Gets the new values of updated inputs into those inputs, in place wherever that is safe."""

from __future__ import annotations

from collections.abc import Iterator

from fusewright.fuse.groups import Group
from fusewright.fuse.stages import Stages, copy_kernel
from fusewright.kernel.ir import Buffer, Kernel, Load, Store, Values


def place_updates(stages: Stages, groups: list[Group]) -> dict[Buffer, Buffer]:
    """Orders, adds to and removes from `groups`. Returns the buffers that become inputs."""
    readers: dict[Buffer, list[Group]] = {}
    writers: dict[Buffer, list[Group]] = {}
    for group in groups:
        for buffer in group.reads:
            readers.setdefault(buffer, []).append(group)
        for buffer in group.writes:
            writers.setdefault(buffer, []).append(group)
    checkers = [group for check in stages.program.checks for group in writers.get(check, ())]
    renamed: dict[Buffer, Buffer] = {}
    needless: set[Group] = set()
    number = len(stages.program.steps)
    for target, new in stages.updates:
        unchanged = [group for group in writers.get(new, ()) if _repeats(group, target, new)]
        changers = [group for group in writers.get(new, ()) if group not in unchanged]
        old_readers = [group for group in readers.get(target, ()) if group not in unchanged]
        if _can_write_directly(target, new, changers, old_readers, checkers):
            for group in changers:
                group.wait_for(old_readers + checkers)
            renamed[new] = target
            needless.update(unchanged)
            continue
        copies = list(_copies_back(stages, target, new, changers, is_partial=bool(unchanged)))
        if new not in readers and new not in stages.layered:
            needless.update(unchanged)
        awaited = readers.get(target, []) + writers[new] + checkers if copies else []
        for kernel in copies:
            groups.append(Group.of(kernel, number))
            groups[-1].wait_for(awaited)
            awaited = groups[-1:]  # which stands for all of them, and keeps the edges few
            number += 1
    for group in needless:  # it stays in the order, and does nothing
        group.members, group.reads, group.writes = [], {}, {}
    return renamed


def _repeats(group: Group, target: Buffer, new: Buffer) -> bool:
    """Whether all that the group does is to copy a part of the input to the same place."""
    if len(group.members) != 1:
        return False
    (store,) = group.members[0].stage.stores
    value = store.value
    is_copy = isinstance(value, Load) and value.buffer is target and not store.revisits
    return is_copy and group.reads[target] == {group.writes[new]}


def _can_write_directly(
    target: Buffer, new: Buffer, changers: list[Group], readers: list[Group], checkers: list[Group]
) -> bool:
    if sum(target in group.reads for group in changers) > 1:
        return False
    for group in changers:
        if group in checkers or any(other.follows(group) for other in readers + checkers):
            return False
        if target in group.reads:
            accumulates = any(m.across and m.stage.writes[0] is new for m in group.members)
            offset = group.writes[new]
            if accumulates or offset is None or group.reads[target] != {offset}:
                return False
    return True


def _copies_back(
    stages: Stages, target: Buffer, new: Buffer, changers: list[Group], is_partial: bool
) -> Iterator[Kernel]:
    if not is_partial or new in stages.layered:
        yield copy_kernel(target, new, stages.numbers)
        return
    for group in changers:
        (piece,) = (member.stage for member in group.members if member.stage.writes[0] is new)
        offset = piece.stores[0].offset
        yield Kernel(piece.outer, (), (Store(target, offset, Values().load(new, offset)),))
