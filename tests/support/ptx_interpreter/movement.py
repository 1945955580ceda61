"""Instructions that move data: between registers, through memory, and within a warp."""

import numpy as np

from tests.support.ptx_interpreter.arithmetic import TYPES
from tests.support.ptx_interpreter.memory import PtxFault

LOCAL_WINDOW = 1 << 60  # where local memory appears among generic addresses


def _listed(operand):
    return operand if isinstance(operand, list) else [operand]


def _gathered(step, registers, type):
    """A row for each thread."""
    return np.stack([step.get(register, type) for register in _listed(registers)], 1)


def _spread(step, registers, rows):
    for register, column in zip(_listed(registers), rows.T, strict=True):
        step.put(register, column)


def _move(step):
    target, source = map(_listed, step.operands)
    if len(target) == len(source):
        step.put(*target, step.get(*source))
    else:
        whole = _gathered(step, source, f"u{step.bits // len(source)}")
        _spread(step, target, whole.view(TYPES[f"u{step.bits // len(target)}"]))


def _load(step):
    target, address = step.operands
    memory, indices = step.locate(address, len(_listed(target)) * step.bits // 8)
    _spread(step, target, memory[indices].view(TYPES[step.type]))


def _store(step):
    address, source = step.operands
    rows = _gathered(step, source, step.type).view(np.uint8)
    memory, indices = step.locate(address, rows.shape[1], is_write=True)
    memory[indices] = rows


_ATOMICS = {"add": np.add, "cas": lambda old, expected, new: np.where(old == expected, new, old)}


def _atomic(step):
    """The threads take their turns in a scrambled order."""
    (operation,) = (_ATOMICS[name] for name in step.modifiers if name in _ATOMICS)
    target, address, *sources = step.operands
    memory, indices = step.locate(address, step.bits // 8, is_write=True)
    operands = list(map(step.get, sources))
    old = np.empty_like(operands[0])
    for k in np.random.default_rng(0).permutation(len(old)):
        (old[k],) = memory[indices[k]].view(old.dtype)
        memory[indices[k]] = operation(old[k : k + 1], *(x[k] for x in operands)).view(np.uint8)
    step.put(target, old)


def _trap(step):
    raise PtxFault("trap")


def _generic_address(step):
    assert step.modifiers == ["local", "u64"]
    step.put(step.operands[0], step.get(step.operands[1]) + LOCAL_WINDOW)


def _shuffle(step):
    target, source, distance, last, mask = step.operands
    assert "bfly" in step.modifiers and last == "31"
    lanes = step.threads % step.grid.block_size % 32
    others = lanes ^ step.get(distance, "s32")
    assert (step.get(mask, "u32") >> others & 1).all()
    step.put(target, step.get(source)[np.arange(len(lanes)) - lanes + others])


def _load_matrices(step):
    target, address = step.operands
    memory, indices = step.locate(address, 16)
    tiles = memory[indices].view(np.uint16).reshape(-1, 4, 8, 8)
    tiles = np.ascontiguousarray(tiles.swapaxes(2, 3) if "trans" in step.modifiers else tiles)
    _spread(step, target, tiles.view(np.uint32).reshape(-1, 4, 32).swapaxes(1, 2).reshape(-1, 4))


def _fragment(*parts):
    """For each lane and each of its values, the place in a column-major tile. A part is a size and
    a stride, fastest first; the first two make up the lane. CUTLASS states the layouts so."""
    places = np.zeros(1, int)
    for size, stride in parts:
        places = (np.arange(size)[:, None] * stride + places).ravel()
    return places.reshape(-1, 32).T


_LEFT = _fragment((4, 32), (8, 1), (2, 16), (2, 8), (2, 128))
_RIGHT = _fragment((4, 16), (8, 1), (2, 8), (2, 64))
_SUMS = _fragment((4, 32), (8, 1), (2, 16), (2, 8))


def _multiply_matrices(step):
    assert step.modifiers[2:5] == ["m16n8k16", "row", "col"]
    target, *sources = step.operands

    def tiles(registers, type, places, height):
        values = _gathered(step, registers, "u32").view(TYPES[type]).astype(np.float64)
        columns = values.reshape(-1, places.size)[:, np.argsort(places.ravel())]
        return columns.reshape(len(columns), -1, height)

    layouts = (_LEFT, _RIGHT, _SUMS), (16, 8, 16)
    left, right, sums = map(tiles, sources, step.modifiers[-3:], *layouts)
    result = (right.swapaxes(1, 2) @ left + sums).reshape(-1, _SUMS.size)
    _spread(step, target, result[:, _SUMS].reshape(-1, 4).astype(np.float32))


MOVEMENT = {
    "mov": _move,
    "ld": _load,
    "st": _store,
    "atom": _atomic,
    "trap": _trap,
    "cvta": _generic_address,
    "shfl": _shuffle,
    "ldmatrix": _load_matrices,
    "mma": _multiply_matrices,
    "bar": lambda step: step.grid.spaces["shared"].synchronise(step.threads),
    "membar": lambda step: None,
    "nanosleep": lambda step: None,
}
