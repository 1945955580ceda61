import ml_dtypes
import numpy as np

from fusewright.graph.dtypes import DType


def test_bfloat16_rounds_as_its_numpy_type_does():
    bits = np.random.default_rng(0).integers(0, 2**32, 3000, dtype=np.uint32)
    bits[::3] &= 0xFFFF8000  # ties
    bits[::7] &= 0x807FFFFF  # subnormal numbers
    values = np.append(bits.view(np.float32), np.float32([0, -0.0, -np.inf, 3.4e38, -1e-45]))
    values = values[~np.isnan(values)]
    rounded = np.float32([DType.bfloat16.convert(x) for x in values.tolist()])
    assert rounded.tobytes() == values.astype(ml_dtypes.bfloat16).astype(np.float32).tobytes()
