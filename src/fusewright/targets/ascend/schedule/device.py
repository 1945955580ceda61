"""The Ascend 910B variants, as `bishengir-opt --hacc-append-device-spec` describes them."""

from __future__ import annotations

from dataclasses import dataclass

BLOCK_BYTES = 32  # buffers and their rows start at a multiple of this
REPEAT_BYTES = 256  # what the vector unit takes in one step
FRACTAL = 16  # the cube unit multiplies squares of this many elements a side


@dataclass(frozen=True)
class Device:
    """Each of the vector `cores` has a unified buffer of its own."""

    name: str
    cores: int
    buffer_bytes: int = 192 * 1024

    @property
    def cube_cores(self) -> int:
        return self.cores // 2


DEVICES = {
    device.name: device
    for device in (
        Device("Ascend910B1", 48),
        Device("Ascend910B2", 48),
        Device("Ascend910B3", 40),
        Device("Ascend910B4", 40),
    )
}
DEFAULT_DEVICE = "Ascend910B1"
