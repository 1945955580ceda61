"""Checks the operators that MindSpore cannot run without a kernel compiler."""

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

ms.set_context(mode=ms.GRAPH_MODE)
ms.set_device("CPU")


@ops.kernel
def differences(x):
    y = output_tensor((x.shape[0] - 1,), x.dtype)  # noqa: F821
    for k in range(x.shape[0] - 1):
        y[k] = x[k + 1] - x[k]
    return y


custom = ops.Custom(differences, func_type="hybrid")


@ms.jit
def both(matrix, column, x):
    return matrix.mv(column), custom(x)


pointers, columns = Tensor([0, 2, 2, 3], ms.int32), Tensor([0, 2, 1], ms.int32)
matrix = ms.CSRTensor(pointers, columns, Tensor([1, 2, 3], ms.float32), (3, 3))
column, squares = Tensor([[1], [10], [100]], ms.float32), Tensor([0, 1, 4, 9], ms.float32)
product, steps = both(matrix, column, squares)
np.testing.assert_array_equal(product.asnumpy(), [[201], [0], [30]])
np.testing.assert_array_equal(steps.asnumpy(), [1, 3, 5])
