import functools

import pytest

import fusewright as fw
from tests.support.describing import interpreted


@pytest.fixture(params=["interpreted", "cpu", "cuda-sim"])
def build(request):
    if request.param == "interpreted":
        return interpreted
    return functools.partial(fw.build, target=request.param)
