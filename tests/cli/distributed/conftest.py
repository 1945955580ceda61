import os
from unittest import mock

import pytest


@pytest.fixture(autouse=True)
def own_environment():
    """Dask sets OMP_NUM_THREADS in this process whenever it starts a worker."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(scope="session")
def client(private_cache, tmp_path_factory):
    """Two worker processes on this machine. One that dies is replaced."""
    distributed = pytest.importorskip("distributed")
    with mock.patch.dict(os.environ):
        cluster = distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=2,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            local_directory=tmp_path_factory.mktemp("dask"),
        )
    with cluster, distributed.Client(cluster) as client:
        yield client
