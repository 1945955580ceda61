"""A model of how much faster a schedule runs on many cores.

It counts what a schedule decides: how evenly its blocks divide, how many launches it takes, and
what runs on one thread. It leaves out the bandwidth of memory, which depends on the machine and
limits any kernel that outgrows the caches.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Protocol

from fusewright.graph.index import Size, estimate
from fusewright.llvm.processor import Processor


class Shareable(Protocol):
    """The schedule of any step."""

    @property
    def work(self) -> Size: ...

    @property
    def blocks(self) -> Size: ...


def launch_ns(threads: int, processor: Processor) -> float:
    """Each doubling of the threads is taken to cost as much again as starting a second one."""
    return math.log2(threads) * processor.launch_cycles / processor.cycles_per_ns


def threads_for(work: int, cores: int, processor: Processor) -> int:
    """As many as the generated code asks for."""
    return max(1, min(cores, 2 * work // processor.parallel_ns))


def phase_ns(schedules: Sequence[Shareable], cores: int, processor: Processor) -> float:
    """The time of steps that share a launch: that of the thread with the most work."""
    steps = [(estimate(x.work), max(1, estimate(x.blocks))) for x in schedules]
    work = sum(work for work, _ in steps)
    threads = min(threads_for(work, cores, processor), sum(blocks for _, blocks in steps))
    largest_shares = (work * math.ceil(blocks / threads) / blocks for work, blocks in steps)
    return max(work / threads, *largest_shares) + launch_ns(threads, processor)


def ideal_ns(work: int, cores: int, processor: Processor) -> float:
    """The time of the same work, if it took one launch and divided evenly."""
    threads = threads_for(work, cores, processor)
    return work / threads + launch_ns(threads, processor)


def speedup(schedule: Shareable, cores: int, processor: Processor) -> float:
    """Of one step in a launch of its own, over its time on one core."""
    return max(1, estimate(schedule.work)) / max(1, phase_ns([schedule], cores, processor))
