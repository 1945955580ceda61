import pytest

from tests.support.describing import Writer


@pytest.fixture
def centred():
    """Makes a description of two kernels: column sums, then each element less its column's."""

    def make(name="centre", tensor="x", shape=(64, 48)):
        d = Writer(name)
        x = d.input(list(shape), name=tensor)
        squares = d.op("Mul", x, x)
        sums = d.op("ReduceSum", squares, shape=[1, shape[1]], axis=[0], keep_dims=True)
        sums["tensor_name"] = f"{tensor}_sums"
        highest = d.op(
            "ReduceMax", d.op("Sub", x, sums), shape=[shape[0], 1], axis=[1], keep_dims=True
        )
        return d.finish(d.op("Add", x, highest))

    return make
