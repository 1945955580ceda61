import functools

import pytest

from tests.targets.cpu.export import calling


@pytest.fixture(scope="session")
def toolchain():
    return calling.toolchain


@pytest.fixture(scope="session")
def in_c(tmp_path_factory):
    return functools.partial(calling.called_from_c, folder=tmp_path_factory.mktemp("callers"))
