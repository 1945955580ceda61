import numpy as np
import pytest

from tests.support.describing import Writer

f32, i32 = np.float32, np.int32
X = np.arange(60, dtype=f32).reshape(3, 4, 5)


def test_views(expect):
    expect(X.reshape(6, 10), "Reshape", X, [-1, 10])
    expect(X[:, :, None], "ExpandDims", X, axis=-2)
    expect(X.transpose(2, 0, 1), "Transpose", X, [2, 0, 1])
    expect(X.transpose(2, 0, 1), "Transpose", X, perm=[-1, 0, 1])
    expect(np.broadcast_to(X, (2, 3, 4, 5)), "BroadcastTo", X)
    expect(np.tile(X, (2, 1, 3, 2)), "Tile", X, [2, 1, 3, 2])


def test_a_long_run_of_views_that_cut_across_each_other(build):
    d = Writer()
    x = d.input([30, 77])
    given = expected = np.arange(30 * 77, dtype=f32).reshape(30, 77)
    for _ in range(30):
        x = d.op("Transpose", d.op("Reshape", x, shape=[35, 66]), [1, 0], shape=[66, 35])
        expected = expected.reshape(35, 66).T
    np.testing.assert_array_equal(build(d.finish(x))(given)[0], expected)


def test_padding_and_joining(expect):
    padded = np.pad(X, [(1, 0), (0, 2), (1, 1)], constant_values=7)
    expect(padded, "PadAkg", X, head=[1, 0, 1], tail=[0, 2, 1], pad_val=7)
    for fill in (np.uint64(2**64 - 1), np.True_):
        x = np.zeros(2, fill.dtype)
        expect(np.append(x, fill), "PadAkg", x, head=[0], tail=[1], pad_val=fill.item())
    expect(np.pad(X, 1), "Pad", X, paddings=[[1, 1]] * 3)
    expect(X[:2, :, :3], "UnPadAkg", X, tail=[1, 0, 2])
    expect(np.concatenate([X, X[:, :1]], 1), "Concat", X, X[:, :1], axis=-2)


@pytest.mark.parametrize(
    ("index", "begin", "end", "strides", "masks"),
    [
        (np.s_[1:99], [1], [99], [1], {}),
        (np.s_[:, -1:0:-2], [5, -1], [0, 0], [1, -2], {"begin_mask": 1, "end_mask": 1}),
        (np.s_[::-1], [0], [0], [-1], {"begin_mask": 1, "end_mask": 1}),
        (np.s_[..., 1:3], [0, 1], [0, 3], [1, 1], {"ellipsis_mask": 1}),
        (np.s_[-1, 2], [-1, 2], [0, 3], [1, 1], {"shrink_axis_mask": 3}),
        (np.s_[None, 1:2, None], [0, 1, 0], [0, 2, 0], [1] * 3, {"new_axis_mask": 5}),
        (np.s_[2:1], [2], [1], [1], {}),
    ],
)
def test_strided_slice(expect, index, begin, end, strides, masks):
    expect(X[index], "StridedSlice", X, begin, end, strides, **masks)


def test_other_slices(expect):
    expect(X[1:, :, 4:0:-2], "StridedSliceV2", X, [4, 1], [0, 2**63 - 1], [-1, 0], [-2, 1])
    expect(X[1:3, 2:, :1], "Slice", X, [1, 2, 0], [2, -1, 1])


def test_split(build):
    d = Writer()
    first = d.op("Split", d.input(X.shape), shape=[3, 2, 5], axis=1)
    second = first | {"tensor_name": "second"}
    d.steps[-1]["output_desc"].append(second)
    np.testing.assert_array_equal(build(d.finish(first, second))(X), np.split(X, 2, 1))


def test_fractal_layout(expect, rng):
    x = rng.random((2, 20, 35), f32)
    blocked = np.zeros((2, 3, 2, 16, 16), f32)
    for m, n in np.ndindex(20, 35):
        blocked[:, n // 16, m // 16, m % 16, n % 16] = x[:, m, n]
    expect(blocked, "TransData", x, src_format="DefaultFormat", dst_format="FRACTAL_NZ")
    expect(x, "TransData", blocked, src_format="FRACTAL_NZ", dst_format="NCHW")


def test_layout_transform(expect, rng):
    x = rng.random((2, 8, 3, 5), f32)
    by_four, by_two = (x.reshape(2, -1, n, 3, 5).transpose(0, 1, 3, 4, 2) for n in (4, 2))
    expect(by_four, "LayoutTransform", x, src_format="NCHW", dst_format="NCHW4c")
    expect(by_two, "LayoutTransform", by_four, src_format="NCHW4c", dst_format="NCHW2c")
    expect(
        x.transpose(0, 2, 3, 1), "LayoutTransform", by_two, src_format="NCHW2c", dst_format="NHWC"
    )
    weights = x.reshape(1, 2, 2, 4, 3, 5).transpose(0, 2, 4, 5, 3, 1)
    expect(weights, "LayoutTransform", x, src_format="OIHW", dst_format="OIHW4i2o")


@pytest.mark.parametrize("expect", ["static"], indirect=True)
def test_gathers_read_zero_out_of_range(expect):
    indices = i32([[3, -1], [4, 0]])
    inside = ((indices >= 0) & (indices < 4))[..., None]
    expect(np.where(inside, X[:, indices % 4], f32(0)), "Gather", X, indices, [1])
    places = np.int64([[2, 3], [0, 4], [-1, 5], [2**62, 0], [1, 1]])
    expect(np.stack([X[2, 3], *[0 * X[0, 0]] * 3, X[1, 1]]), "GatherNd", X, places)


@pytest.mark.parametrize("expect", ["static"], indirect=True)
def test_scatters_add_duplicates_and_skip_what_is_out_of_range(expect):
    base, updates = f32([[1, 1], [2, 2]]), f32([[1, 2], [3, 4], [5, 6], [7, 8]])
    expect(f32([[1, 1], [8, 10]]), "TensorScatterAdd", base, i32([1, 2, 1, -1]), updates)
    expect(f32([[1, 2], [2, 2]]), "TensorScatterAdd", base, i32([[0, 1], [0, 2]]), f32([1, 9]))
    expect(f32([[3, 4], [0, 0], [8, 10]]), "UnsortedSegmentSum", updates, i32([2, 0, -1, 2]), [3])


def test_one_hot(expect):
    indices = i32([2, -1, 0, 3])
    hot = np.where(indices[:, None] == np.arange(3), f32(5), f32(1))
    expect(hot, "OneHot", indices, [3], f32([5]), f32([1]), axis=-1)
    expect(hot.T.astype(i32), "OneHot", indices, 5, 1, depth=3, axis=0)
    expect(np.eye(300, dtype=np.int8)[[4]], "OneHot", np.int8([4]), 1, 0, depth=300)
