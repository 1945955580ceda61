"""What ONNX Runtime's quantisers write, compared with what it computes."""

import numpy as np
import onnx
import pytest

from fusewright.frontends.onnx.whole import read_model
from fusewright.graph.dtypes import DType
from fusewright.targets.cpu.compilation import CpuCompilation
from fusewright.targets.options import Options
from tests.frontends.onnx.modelling import assert_agrees, model_of, normal, onnx_runtime, session_of

NETWORK = """g (float[n, 3, 6, 6] x) => (float[n, 5] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
    b = Relu(a)
    c = Conv(b, w2)
    d = Sigmoid(c)
    e = Mul(d, c)
    f = Add(e, b)
    h = Concat<axis = 1>(f, b)
    i = GlobalAveragePool(h)
    j = Flatten(i)
    k = MatMul(j, w3)
    y = Gemm<transB = 1>(k, w4, b4)
}"""
SHAPES = {
    "w1": (8, 3, 3, 3),
    "b1": (8,),
    "w2": (8, 8, 1, 1),
    "w3": (16, 9),
    "w4": (5, 9),
    "b4": (5,),
}


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_a_quantised_network(form, tmp_path):
    tools = pytest.importorskip("onnxruntime.quantization")
    model = model_of(NETWORK, **{name: normal(*shape) / 4 for name, shape in SHAPES.items()})
    del model.opset_import[1:]
    paths, x = (tmp_path / "real.onnx", tmp_path / "quantised.onnx"), normal(4, 3, 6, 6)
    onnx.save(model, paths[0])

    class Samples:
        feeds = iter([{"x": x}])

        def get_next(self):
            return next(self.feeds, None)

    # With 7 bits, ONNX Runtime's products saturate on no processor.
    settings = {"reduce_range": True, "per_channel": form != "dynamic"}
    if form == "dynamic":
        tools.quantize_dynamic(*paths, weight_type=tools.QuantType.QUInt8, **settings)
    else:
        kind = tools.QuantType.QInt8 if form == "QDQ" else tools.QuantType.QUInt8
        form = tools.QuantFormat[form]
        tools.quantize_static(*paths, Samples(), form, activation_type=kind, **settings)
    assert_agrees(onnx.load(paths[1]), [x], [x[:1]], reference=onnx_runtime, tolerance=0.02)


@pytest.mark.parametrize("zero_points", ["", ", zeros"])
def test_weights_of_four_bits(zero_points):
    octets = np.random.default_rng(0).integers(0, 256, (6, 3, 8), np.uint8)
    model = model_of(
        f"""g (float[n, 40] x) => (float[n, 6] y) {{
            y = com.microsoft.MatMulNBits<K = 40, N = 6, bits = 4, block_size = 16>(
                x, w, scales{zero_points})
        }}""",
        w=octets,
        scales=normal(18),
        zeros=octets[:, 0, :2].ravel(),
    )
    assert_agrees(model, [normal(1, 40)], [normal(9, 40)], reference=onnx_runtime)


def test_only_an_accuracy_level_allows_a_narrower_product():
    def product(level):
        text = f"""g (float[64, 64] x) => (float[64, 32] y) {{
            y = com.microsoft.MatMulNBits<
                K = 64, N = 32, block_size = 32, accuracy_level = {level}>(x, w, scales)
        }}"""
        session = session_of(text, w=octets, scales=scales.ravel())
        return session.run(None, {"x": normal(64, 64)})[0]

    octets, scales = np.random.default_rng(0).integers(0, 256, (32, 2, 16), np.uint8), normal(32, 2)
    nibbles = np.stack([octets & 15, octets >> 4], -1).reshape(32, 2, 32)
    exact = normal(64, 64) @ ((nibbles - 8.0) * scales[..., None]).reshape(32, 64).T
    for level, tolerance in {0: 1e-6, 1: 1e-6, 4: 5e-3}.items():
        assert np.linalg.norm(product(level) - exact) < tolerance * np.linalg.norm(exact)


@pytest.mark.parametrize("kind", ["INT4", "UINT4", "FLOAT8E4M3FN"])
def test_large_weights_of_narrow_types_stay_in_their_form(kind):
    model = model_of(
        """g (float[n, 129] x) => (float[n, 65] y) {
            real = DequantizeLinear<axis = 0, block_size = 32>(w, scales)
            y = MatMul(x, real)
        }""",
        opset=21,
        scales=normal(5, 65),
    )
    octets = np.random.default_rng(0).integers(0, 64, 129 * 65, np.uint8)
    packed = octets[: -(-octets.size // 2)] * 3 if "INT" in kind else octets
    number = onnx.TensorProto.DataType.Value(kind)
    model.graph.initializer.add(
        name="w", data_type=number, dims=[129, 65], raw_data=packed.tobytes()
    )
    assert_agrees(model, [normal(3, 129)])


def test_the_operators_that_the_transformer_optimiser_writes():
    model = model_of(
        """g (float[1, n, 8] x) => (float[1, n, 8] y) {
            a = com.microsoft.BiasGelu(x, v)
            b = com.microsoft.FastGelu(a, w)
            c, "", "", sum = com.microsoft.SkipLayerNormalization<epsilon = 1e-3>(b, x, v, w, w)
            d = com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 1e-3>(c, sum, v)
            e = SimplifiedLayerNormalization(d, w)
            f = com.microsoft.FusedMatMul<transB = 1, alpha = 0.5>(e, m)
            y = com.microsoft.QuickGelu(f)
        }""",
        v=normal(8),
        w=normal(8, seed=1),
        m=normal(8, 8),
    )
    assert_agrees(model, [normal(1, 5, 8)], reference=onnx_runtime)


@pytest.mark.parametrize("zero_point", [np.uint8(7), np.int8(-3)])
def test_a_round_trip_gives_the_bits_of_its_integers(zero_point):
    text = """g (float[n] x) => (float[n] y) {
        q = QuantizeLinear(x, scale, zero)
        y = DequantizeLinear(q, scale, zero)
    }"""
    x = np.float32([np.nan, np.inf, -np.inf, -0.0, -0.1, 0.25, 0.75, 1e9, *normal(50) * 50])
    (y,) = session_of(text, scale=np.float32(0.5), zero=zero_point).run(None, {"x": x})
    ends = np.iinfo(zero_point.dtype)
    q = np.clip(np.nan_to_num(np.rint(x * 2) + zero_point, nan=ends.min), ends.min, ends.max)
    assert y.tobytes() == np.float32((q.astype(int) - zero_point) * 0.5).tobytes()


def test_a_padded_convolution_multiplies_bytes_whatever_its_zero_points():
    model = model_of(
        """g (uint8[1, 64, 28, 28] x, uint8 zero) => (int32[1, 16, 28, 28] y) {
            y = ConvInteger<pads = [1, 1, 1, 1]>(x, w, zero, middle)
        }""",
        w=np.uint8(normal(16, 64, 3, 3) * 20 + 128),
        middle=np.uint8(127),
    )
    whole = read_model(model.SerializeToString())
    steps = CpuCompilation(whole.graph, whole.signature, Options()).plan.program.steps
    (product,) = (step for step in steps if step.is_contraction)
    assert max(product.reads, key=lambda buffer: buffer.size).dtype is DType.uint8
    assert_agrees(model, [np.uint8(normal(1, 64, 28, 28) * 20 + 128), np.uint8(9)])


def test_layers_with_scales_of_their_own_share_one_kernel():
    layers = "".join(
        f"""q{k} = QuantizeLinear(x{k}, s{k}, z{k})
        r{k} = DequantizeLinear(q{k}, s{k}, z{k})
        x{k + 1} = MatMul(r{k}, w)
        """
        for k in range(16)
    )
    weights = {f"s{k}": np.float32(0.031 + k / 999) for k in range(16)}
    weights |= {f"z{k}": np.uint8(120 + k) for k in range(16)}
    turn = np.roll(np.eye(32, dtype=np.float32), 1, 0)
    text = f"g (float[n, 32] x0) => (float[n, 32] x16) {{ {layers} }}"
    model = model_of(text, 19, w=turn, **weights)
    whole = read_model(model.SerializeToString())
    assert len(CpuCompilation(whole.graph, whole.signature, Options()).module.ir.separable) < 8
    assert_agrees(model, [normal(5, 32)])
