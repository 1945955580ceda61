"""Loads, stores, gathers and scatters under a mask, whether or not the processor has them."""

from __future__ import annotations

from fusewright.llvm.builder import VOID, Reg, Type


def masked(operation: str, type: Type, pointer: Reg, mask: Reg, value: Reg | None = None) -> Reg:
    """`operation` is load or gather, where lanes that are off give 0, or store or scatter."""
    fn = pointer.fn
    if not mask.ref.startswith("%") or _is_native(operation, type, fn.module.features):
        return _intrinsic(operation, type, pointer, mask, value)
    # LLVM would branch for each lane. That is compiled once, and run only if some lane is off.
    name = f"masked_{operation}_{type.suffix}"
    arguments = [pointer, mask, *([value] if value else [])]
    if name not in fn.module.functions:
        helper = fn.module.function(name, VOID if value else type, [x.type for x in arguments])
        result = _intrinsic(operation, type, *helper.parameters)
        helper.ret(None if value else result)

    def by_lane() -> list[Reg]:
        result = fn.call(name, fn.module.functions[name].result, arguments)
        return [] if value else [result]

    def whole() -> list[Reg]:
        if value is None:
            return [pointer.load(type)]
        pointer.store(value)
        return []

    if pointer.type.lanes > 1:
        results = by_lane()
    else:
        results = fn.branch(mask.bitcast(Type(f"i{type.lanes}")).eq(-1), whole, by_lane)
    return results[0] if results else fn.poison(VOID)


def _is_native(operation: str, type: Type, features: frozenset[str]) -> bool:
    if operation in ("load", "store"):
        return "avx512bw" in features or ("avx2" in features and type.bits >= 32)
    return "avx512f" in features and type.bits >= 32


def _intrinsic(
    operation: str, type: Type, pointer: Reg, mask: Reg, value: Reg | None = None
) -> Reg:
    fn, name = pointer.fn, f"llvm.masked.{operation}.{type.suffix}.{pointer.type.suffix}"
    if value:
        return fn.call(name, VOID, [value, pointer, mask])
    return fn.call(name, type, [pointer, mask, fn.const(type, 0)])
