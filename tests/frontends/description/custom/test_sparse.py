import numpy as np
import pytest
import scipy.sparse

from fusewright.frontends.description import read_description
from fusewright.verify import description_inputs
from tests.support.describing import Writer
from tests.support.random_graphs import guarded


def everything(pointers, columns, values, dense):
    """The product, the row sums, and each value's row."""
    d = Writer()
    p, j, v, x = (d.input(a.shape, a.dtype) for a in (pointers, columns, values, dense))
    height, like = len(pointers) - 1, {"dtype": values.dtype}
    return d.finish(
        d.op("CSRMM", p, j, v, x, shape=[height, dense.shape[1]], **like),
        d.op("CSRReduceSum", p, j, v, shape=[height, 1], axis=1, **like),
        d.op("CSR2COO", p, shape=values.shape, nnz=len(values)),
    )


@pytest.mark.parametrize(
    "height, width, dtype",
    [(900, 1, "float32"), (300, 43, "float64"), (1, 8, "int32"), (40, 33, "float16")],
)
def test_against_scipy(build, height, width, dtype):
    rng = np.random.default_rng(0)
    full = rng.integers(1, 4, (height, 70)) * (rng.random((height, 70)) < rng.random((height, 1)))
    matrix, dense = scipy.sparse.csr_array(full), rng.integers(-3, 4, (70, width))
    arrays = matrix.indptr, matrix.indices, matrix.data.astype(dtype), dense.astype(dtype)
    product, sums, rows = build(everything(*arrays))(*map(guarded, arrays))
    np.testing.assert_array_equal(product, matrix @ dense)
    np.testing.assert_array_equal(sums[:, 0], matrix.sum(1))
    np.testing.assert_array_equal(rows, matrix.tocoo().row)


def test_pointers_in_disorder_give_each_value_to_one_row_at_most(build):
    pointers, columns = np.int64([1, 3, -(2**63), 2, 2**63 - 1, 0]), np.int64([0, -1, 0, 2**62, 1])
    arrays = pointers, columns, np.float32([1, 2, 4, 8, 16]), np.float32([[1], [10]])
    product, sums, rows = build(everything(*arrays))(*map(guarded, arrays))
    np.testing.assert_array_equal(
        [product[:, 0], sums[:, 0]], [[4, 0, 0, 160, 0], [6, 0, 0, 24, 0]]
    )
    np.testing.assert_array_equal(rows, [-1, 0, 0, 3, 3])


def test_a_size_of_the_dense_operand_that_turns_out_to_be_1_broadcasts(build):
    d = Writer()
    operands = d.input([3], "int32"), d.input([3], "int32"), d.input([3]), d.input(["s0", "s1"])
    kernel = build(d.finish(d.op("CSRMul", *operands, shape=[3], dtype="float32")))
    matrix = np.int32([0, 1, 3]), np.int32([1, 0, 1]), np.float32([1, 2, 3])
    assert kernel(*matrix, np.float32([[10, 100]]))[0].tolist() == [100, 20, 300]
    assert kernel(*matrix, np.float32([[10], [100]]))[0].tolist() == [10, 200, 300]


def test_the_checker_makes_up_a_real_matrix():
    like = np.zeros(31, np.int32), np.zeros(500, np.int32), np.zeros(500), np.zeros((40, 2))
    pointers, columns, values, _ = description_inputs(read_description(everything(*like)))
    scipy.sparse.csr_array((values, columns, pointers), (30, 40)).check_format()
    assert pointers[-1] == 500 and len(set(pointers)) > 25 and len(set(columns)) == 40
