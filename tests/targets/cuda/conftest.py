import pytest

from tests.support.gpus import TARGETS


@pytest.fixture(params=TARGETS)
def target(request):
    return request.param
