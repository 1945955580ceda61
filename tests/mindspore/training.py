"""Trains a small network in MindSpore: training.py RESULT [enable].

Saves the losses and the weights, a rounded array, a convolution, and the loaded kernel libraries.
"""

import sys
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

if "enable" in sys.argv:
    import fusewright.mindspore

    fusewright.mindspore.enable()

ms.set_context(mode=ms.GRAPH_MODE)
ms.set_device("CPU")
rng = np.random.default_rng(0)

network = nn.SequentialCell(nn.Dense(24, 1024), nn.LayerNorm((1024,)), nn.GELU(), nn.Dense(1024, 5))
for weight in network.trainable_params():
    weight.set_data(Tensor(0.1 * rng.standard_normal(weight.shape, "f")))
optimizer = nn.AdamWeightDecay(network.trainable_params(), 1e-4, eps=1e-3, weight_decay=0.1)
step = nn.TrainOneStepCell(nn.WithLossCell(network, nn.MSELoss()), optimizer).set_train()
batch = [Tensor(rng.standard_normal((512, width), "f")) for width in (24, 5)]
losses = [step(*batch).asnumpy() for _ in range(5)]


@ms.jit
def fatal_to_akg(x):
    return ops.round(x * 3) - x


rounded = fatal_to_akg(batch[1]).asnumpy()
# Height, width and channels are alike, so that a mistaken layout would fit.
images, filters = (Tensor(rng.random(shape, "f")) for shape in ((2, 3, 3, 3), (3, 3, 3, 3)))
convolved = ms.jit(ops.conv2d)(images, filters, pad_mode="same").asnumpy()
weights = np.concatenate([weight.asnumpy().ravel() for weight in network.trainable_params()])
mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
loaded = sorted(path for path in mapped if "akg_kernel_meta" in path)
np.savez(
    sys.argv[1], losses=losses, weights=weights, rounded=rounded, convolved=convolved, loaded=loaded
)
