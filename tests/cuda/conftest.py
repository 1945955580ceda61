import pytest
from gpus import TARGETS


@pytest.fixture(params=TARGETS)
def target(request):
    return request.param
