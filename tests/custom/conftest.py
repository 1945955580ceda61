import functools

import pytest
from describing import interpreted

import fusewright as fw


@pytest.fixture(params=["interpreted", "cpu", "cuda-sim"])
def build(request):
    if request.param == "interpreted":
        return interpreted
    return functools.partial(fw.build, target=request.param)
