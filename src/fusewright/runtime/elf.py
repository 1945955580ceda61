"""The records of 64-bit little-endian ELF, and a reader of LLVM's object files."""

from __future__ import annotations

from dataclasses import dataclass
from struct import Struct
from typing import NamedTuple

HEADER = Struct("<16sHHIQQQIHHHHHH")
SEGMENT = Struct("<IIQQQQQQ")
SECTION = Struct("<IIQQQQIIQQ")
SYMBOL = Struct("<IBBHQQ")
RELOCATION = Struct("<QIIq")
TAG = Struct("<qQ")

PROGBITS, SYMTAB, STRTAB, RELA, HASH, DYNAMIC, NOBITS, DYNSYM = 1, 2, 3, 4, 5, 6, 8, 11
WRITE, ALLOC, EXECUTE = 1, 2, 4
LOCAL, GLOBAL, UNIQUE = 0, 1, 10


class Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    align: int
    entry_size: int


class Symbol(NamedTuple):
    name: str
    binding: int
    section: int  # 0 if another file defines it
    value: int
    size: int


class Relocation(NamedTuple):
    section: int
    offset: int
    type: int
    symbol: Symbol
    addend: int


@dataclass(frozen=True, eq=False)
class ObjectFile:
    """`sections` are those that take up memory, by their number."""

    code: bytes
    machine: int
    sections: dict[int, Section]
    symbols: list[Symbol]
    relocations: list[Relocation]

    def content(self, section: Section) -> bytes:
        return _content(self.code, section)


def read_object(code: bytes) -> ObjectFile:
    _, _, machine, *_ = HEADER.unpack_from(code)
    sections, symbols = _sections(code), read_symbols(code)
    loaded = {k: section for k, section in enumerate(sections) if section.flags & ALLOC}
    relocations = [
        Relocation(section.info, offset, type, symbols[symbol], addend)
        for section in sections
        if section.type == RELA and section.info in loaded
        for offset, type, symbol, addend in RELOCATION.iter_unpack(_content(code, section))
    ]
    return ObjectFile(code, machine, loaded, symbols, relocations)


def read_symbols(code: bytes) -> list[Symbol]:
    sections = _sections(code)
    (table,) = (section for section in sections if section.type == SYMTAB)
    names = _content(code, sections[table.link])
    return [
        Symbol(names[name : names.index(0, name)].decode(), info >> 4, section, value, size)
        for name, info, _, section, value, size in SYMBOL.iter_unpack(_content(code, table))
    ]


def _sections(code: bytes) -> list[Section]:
    _, _, _, _, _, _, start, _, _, _, _, _, count, _ = HEADER.unpack_from(code)
    rows = SECTION.iter_unpack(code[start : start + count * SECTION.size])
    return [Section(*row) for row in rows]


def _content(code: bytes, section: Section) -> bytes:
    return code[section.offset : section.offset + section.size]
