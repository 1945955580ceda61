import numpy as np
import pytest
import scipy.signal
import scipy.sparse

from tests.support.describing import Writer, interpreted

f32, i32 = np.float32, np.int32
NZ, PLAIN = "FRACTAL_NZ", "DefaultFormat"


@pytest.fixture
def small(rng):
    """Whole numbers, whose sums are exact in any order."""
    return lambda *shape, dtype=f32: rng.integers(-3, 4, shape).astype(dtype)


def blocked(x):
    x = np.pad(x, [(0, -size % 16) for size in x.shape])
    return x.reshape(len(x) // 16, 16, -1, 16).transpose(2, 0, 1, 3).copy()


def test_matmul(expect, small):
    a, b, bias = small(5, 7), small(7, 3), small(3)
    expect(a @ b + bias, "MatMul", a, b, bias)
    expect(a @ b, "MatMul", a.T, b.T, transpose_a=True, transpose_b=True)
    expect((a @ b).astype(i32), "MatMul", a.astype(np.int8), b.astype(np.int8))
    a, b = small(2, 1, 5, 7), small(3, 7, 4)
    expect(a @ b, "BatchMatMul", a, b)


def test_half_products_are_summed_in_float32(expect):
    ones = np.ones((1, 5000), np.float16)
    expect(np.float16([[5000]]), "MatMul", ones, ones, transpose_b=True)


@pytest.mark.parametrize(("feature", "width"), [("sse", 12), ("avx", 24), ("avx512", 48)])
@pytest.mark.parametrize("flipped", [False, True])
def test_packed_operand(expect, small, feature, width, flipped):
    a, b = small(3, 5), small(5, 60)
    packed = np.concatenate([b[:, n : n + width].ravel() for n in range(0, 60, width)])
    stored = packed.reshape(b.T.shape if flipped else b.shape)
    target = {"target_info": {"feature": feature}}
    expect(a @ b, "MatMul", a, stored, pack_b=True, transpose_b=flipped, top_level=target)


def test_fractal_matmul(expect, small):
    a, b, bias = small(32, 20), small(20, 40), small(40)
    operands = blocked(a), blocked(b.T), bias
    formats = [NZ, NZ, PLAIN, NZ]
    expect(blocked(a @ b + bias), "MatMul", *operands, transpose_b=True, formats=formats)
    expect(a @ b + bias, "MatMul", a, blocked(b), bias, formats=[PLAIN, NZ])


def correlated(x, weights, stride=(1, 1), dilation=(1, 1), pad=(0, 0, 0, 0)):
    """NCHW by OIHW."""
    x = np.pad(x, [(0, 0), (0, 0), pad[:2], pad[2:]])
    outputs, depth, *kernel = weights.shape
    spread = np.zeros((outputs, depth, *((np.array(kernel) - 1) * dilation + 1)), x.dtype)
    spread[..., :: dilation[0], :: dilation[1]] = weights
    groups = x.shape[1] // depth
    planes = []
    for o in range(outputs):
        first = o // (outputs // groups) * depth
        planes.append(
            scipy.signal.correlate(
                x[:, first : first + depth], spread[o : o + 1], "valid", "direct"
            )
        )
    return np.concatenate(planes, 1)[..., :: stride[0], :: stride[1]]


WINDOW = {"stride": [2, 1], "dilation": [1, 2]}
PAD = [1, 0, 2, 1]


@pytest.mark.parametrize(("label", "channels"), [("DefaultFormat", 1), ("NHWC", 3)])
def test_the_format_attribute_yields_to_the_inputs_own(small, label, channels):
    x, weights, d = small(2, 3, 3, 3), small(3, 3, 3, 3), Writer()
    expected = np.moveaxis(correlated(x, weights, [1, 1], [1, 1], [0] * 4), 1, channels)
    operands = [d.input(t.shape, t.dtype, label) for t in (x, weights)]
    description = d.finish(d.op("Conv2D", *operands, shape=expected.shape))
    description["op_desc"][0]["attr"] = [{"name": "format", "value": "NCHW"}]
    (found,) = interpreted(description)(*(np.moveaxis(t, 1, channels) for t in (x, weights)))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_convolution(expect, small, groups):
    x, weights = small(2, 4, 7, 8), small(8, 4 // groups, 3, 2)
    expected = correlated(x, weights, pad=PAD, **WINDOW)
    shared = {"pad_list": PAD, "groups": groups}
    expect(expected, "Conv2D", x, weights, data_format="NCHW", **shared, **WINDOW)
    last = [np.moveaxis(t, 1, 3) for t in (expected, x, weights)]
    expect(last[0], "Conv2D", *last[1:], stride=[1, 1, 2, 1], dilation=[1, 1, 1, 2], **shared)


@pytest.mark.parametrize("expect", ["static"], indirect=True)
def test_padding_that_was_applied_beforehand_is_not_applied_again(expect, small):
    x, weights = small(1, 2, 6, 6), small(3, 2, 3, 3)
    expected, x, weights = (np.moveaxis(t, 1, 3) for t in (correlated(x, weights), x, weights))
    expect(expected, "Conv2D", x, weights, pad_list=[1, 1, 1, 1])


def channel_blocks(x, block):
    return np.moveaxis(x.reshape(len(x), -1, block, *x.shape[2:]), 2, -1)


def test_blocked_convolution(expect, small):
    x, weights = small(2, 4, 7, 8), small(6, 4, 3, 2)
    settings = {"data_format": "NC1HWC0", "pad": PAD, **WINDOW}
    expected = channel_blocks(correlated(x, weights, pad=PAD, **WINDOW), 3)
    packed = weights.reshape(2, 3, 2, 2, 3, 2).transpose(0, 2, 4, 5, 3, 1)
    expect(expected, "Conv2D", channel_blocks(x, 2), packed, **settings)
    weights = small(4, 1, 3, 2)
    expected = channel_blocks(correlated(x, weights, pad=PAD, **WINDOW), 2)
    packed = weights.reshape(2, 2, 1, 1, 3, 2).transpose(0, 2, 4, 5, 3, 1)
    for block in (2, 4):
        expect(expected, "Conv2D", channel_blocks(x, block), packed, is_depth_wise=True, **settings)


@pytest.mark.parametrize(
    ("kind", "fill", "reduce"), [("max", -np.inf, np.max), ("avg", 0, np.mean)]
)
def test_pooling(expect, small, kind, fill, reduce):
    x = small(2, 4, 6, 7) - 5
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (0, 1)], constant_values=fill)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (2, 4), (2, 3))
    pooled = reduce(windows[:, :, ::2, ::2], (4, 5))
    window = {"pool_type": kind, "kernel_size": [2, 4], "strides": [2, 2]}
    expect(pooled, "Pool2D", x, data_layout="NCHW", pad=[1, 0, 1, 1], **window)
    expected, blocks = channel_blocks(pooled, 2), channel_blocks(x, 2)
    expect(
        expected, "Pool2D", blocks, data_layout="NCHW2c", pad=[1, 0, 0, 0], round_mode=1, **window
    )
    whole = {"pool_type": kind, "data_layout": "NHWC", "global": True}
    expect(reduce(x, (1, 2), keepdims=True), "Pool2D", x, tolerance=1e-6, **whole)


def test_sparse_rows(expect, rng, small):
    dense = small(6, 5) * (rng.random((6, 5)) < 0.5)
    dense[[0, 3, 5]] = 0
    matrix = scipy.sparse.csr_array(dense)
    p, j, v, rows = matrix.indptr, matrix.indices, matrix.data, matrix.tocoo().row
    other, full = small(5, 3), small(6, 5) + 5
    expect(dense @ other, "CSRMM", p, j, v, other)
    expect(dense @ other[:, :1], "CSRMV", p, j, v, other[:, :1])
    expect(v * full[rows, j], "CSRMul", p, j, v, full)
    expect(v * full[0, j], "CSRMul", p, j, v, full[0])
    expect(v / full[rows, 0], "CSRDiv", p, j, v, full[:, :1])
    expect(full[rows, j], "CSRGather", p, j, full)
    expect(dense.sum(1, keepdims=True), "CSRReduceSum", p, j, v, axis=1)
    expect(rows, "CSR2COO", p, nnz=len(v))
    expect(p, "COO2CSR", rows, height=6)


def test_sparse_indices_out_of_range_are_harmless(expect):
    pointers, columns = i32([-5, 1, 2**31 - 1]), i32([1, 2**31 - 1, -1, 0])
    expect(f32([[20], [40]]), "CSRMV", pointers, columns, f32([1, 2, 3, 4]), f32([[10], [20]]))
