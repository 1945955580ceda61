"""An exported library as its caller sees it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fusewright.graph.signature import Port, Signature
from fusewright.runtime.binary import Binary
from fusewright.targets.manifest import identifier
from fusewright.targets.weights import Weights


@dataclass(frozen=True)
class Interface:
    """The binary's last inputs come from the `weights`, so the caller does not pass them."""

    binary: Binary
    weights: Weights | None = None

    @property
    def signature(self) -> Signature:
        whole, stored = self.binary.signature, len(self.weights.offsets) if self.weights else 0
        return replace(whole, inputs=whole.inputs[: len(whole.inputs) - stored])

    @property
    def ports(self) -> list[Port]:
        return self.signature.ports

    def function(self, suffix: str) -> str:
        return f"{identifier(self.binary.signature.name)}_{suffix}"

    @property
    def serves_mindspore(self) -> bool:
        """MindSpore passes no sizes, and has no way to hear that weights are missing."""
        return not self.binary.symbols and not self.weights

    @property
    def exports(self) -> list[str]:
        suffixes = ["call", "shape"]
        suffixes += ["kernel"] if self.serves_mindspore else []
        suffixes += ["load", "unload"] if self.weights else []
        return list(map(self.function, suffixes))
