"""Takes large tensors out of a serialised model before it is parsed.

The Protocol Buffers library copies all that it parses, which would hold the weights twice more.
So a tensor's bytes are replaced by a reference to them, in ONNX's own form for external data.
"""

from __future__ import annotations

from fusewright.frontends.onnx import limits
from fusewright.frontends.onnx.files import OWN, ModelError

_LARGE_BYTES = 4096
# The fields of each message, by their numbers in onnx.proto, that lead to tensors.
_NESTED = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}
_RAW_DATA, _EXTERNAL_DATA, _DATA_LOCATION = 9, 13, 14
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}


def without_weights(data: memoryview) -> bytes:
    return _stripped(data, 0, len(data), "model", 0)


def _stripped(data: memoryview, at: int, end: int, message: str, depth: int) -> bytes:
    if depth > 3 * limits.NESTING + 4:
        raise ModelError(f"its graphs are nested more than {limits.NESTING} deep")
    pieces, copied, reference = [], at, b""
    while at < end:
        start = at
        tag, at = _varint(data, at, end)
        field, kind = divmod(tag, 8)
        if kind in _FIXED_BYTES:
            size = _FIXED_BYTES[kind]
        elif kind in (_VARINT, _DELIMITED):
            size, at = _varint(data, at, end)
            size *= kind == _DELIMITED
        else:
            raise ModelError(f"it is no ONNX model, or is damaged at byte {start}")
        if (at := at + size) > end:
            raise ModelError(f"it is cut short, or damaged at byte {start}")
        if size < _LARGE_BYTES:
            continue
        if inner := _NESTED.get(message, {}).get(field):
            made = _field(field, _stripped(data, at - size, at, inner, depth + 1))
        elif (message, field) == ("tensor", _RAW_DATA):
            made, reference = b"", _reference(at - size, size)
        else:
            continue
        pieces += [bytes(data[copied:start]), made]
        copied = at
    # Of a field that is given twice, the last counts.
    return b"".join([*pieces, bytes(data[copied:end]), reference])


def _reference(offset: int, length: int) -> bytes:
    entries = {"location": OWN, "offset": str(offset), "length": str(length)}
    pairs = (_field(1, key.encode()) + _field(2, value.encode()) for key, value in entries.items())
    return b"".join(_field(_EXTERNAL_DATA, pair) for pair in pairs) + bytes([_DATA_LOCATION * 8, 1])


def _varint(data: memoryview, at: int, end: int) -> tuple[int, int]:
    value = 0
    for k in range(min(10, end - at)):
        value |= (data[at + k] & 127) << 7 * k
        if data[at + k] < 128:
            return value, at + k + 1
    raise ModelError(f"it is cut short, or damaged at byte {at}")


def _field(number: int, content: bytes) -> bytes:
    head = bytearray()
    for value in (number * 8 + _DELIMITED, len(content)):
        while value >= 128:
            value, low = divmod(value, 128)
            head.append(low + 128)
        head.append(value)
    return bytes(head) + content
