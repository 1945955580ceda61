"""The JSON file beside exported code. MindSpore reads its keys in camel case."""

from __future__ import annotations

import hashlib
import json
import re

from fusewright.graph.index import Size
from fusewright.graph.signature import Echo, Port, Signature

FORMAT_VERSION = 1
GENERATOR = "fusewright"


def identifier(name: str) -> str:
    """A kernel's name as C, PTX and MLIR can spell it. MindSpore's names stay as they are."""
    plain = re.sub(r"\W", "_", name, flags=re.ASCII)
    return plain if re.match(r"[A-Za-z_]\w", plain) else f"k_{plain}"


def manifest(
    signature: Signature, target: str, entry: str | None, code: bytes, **keys: object
) -> bytes:
    """`keys` are the target's own."""
    inputs = [
        _argument(port) | {"written": k in signature.written}
        for k, port in enumerate(signature.inputs)
    ]
    content = {
        "formatVersion": FORMAT_VERSION,
        "generator": GENERATOR,
        "target": target,
        "op": signature.name,
        "kernelName": entry,
        "sha256": hashlib.sha256(code).hexdigest(),
        "inputs": inputs,
        "outputs": [_argument(result) for result in signature.results],
    }
    return _encoded(content | keys)


def with_keys(about: bytes, **keys: object) -> bytes:
    return _encoded(json.loads(about) | keys)


def _encoded(content: object) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"


def stored_size(size: Size) -> int | str:
    return size if isinstance(size, int) else repr(size)


def _argument(port: Port | Echo) -> dict[str, object]:
    if isinstance(port, Echo):
        return {"name": port.name, "input": port.input}
    shape = [stored_size(size) for size in port.shape]
    return {"name": port.name, "dtype": port.dtype.name, "shape": shape}
