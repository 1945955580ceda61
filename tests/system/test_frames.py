"""Calls that cross the end of a block of frames map no memory."""

import pytest

from fusewright.system.frames import with_room_for_frames

resource = pytest.importorskip("resource")
CALLS = 1000


def descend(depth):
    """At one depth or another, the loop's calls are the first ones in a new block."""
    for _ in range(CALLS if depth else 0):
        descend(0)
    if depth:
        descend(depth - 1)


def test_deep_calls_take_few_page_faults():
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    with_room_for_frames(lambda: descend(400))
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < CALLS // 4
