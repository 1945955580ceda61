"""Gets the values that replace whole inputs into those inputs, with no copy where that is safe."""

from __future__ import annotations

from fusewright.fuse.groups import Group
from fusewright.fuse.stages import Stages, copy_kernel
from fusewright.kernel.ir import Buffer


def place_updates(stages: Stages, groups: list[Group]) -> dict[Buffer, Buffer]:
    """Orders and adds to `groups`. Returns the buffers that become inputs."""
    readers: dict[Buffer, list[Group]] = {}
    writers: dict[Buffer, list[Group]] = {}
    for group in groups:
        for buffer in group.reads:
            readers.setdefault(buffer, []).append(group)
        for buffer in group.writes:
            writers.setdefault(buffer, []).append(group)
    checkers = [group for check in stages.program.checks for group in writers.get(check, ())]
    renamed: dict[Buffer, Buffer] = {}
    for number, (target, new) in enumerate(stages.updates, len(stages.program.steps)):
        changers, old_readers = writers.get(new, []), readers.get(target, [])
        is_free = target not in writers  # else an earlier version has been changed in place
        if is_free and _can_write_directly(target, new, changers, old_readers, checkers):
            for group in changers:
                group.wait_for(old_readers + checkers)
            renamed[new] = target
        else:
            groups.append(Group.of(copy_kernel(target, new, stages.numbers), number))
            groups[-1].wait_for(old_readers + writers.get(target, []) + changers + checkers)
    return renamed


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
