"""Links our own object files into a shared library, for either processor on any host.

They need little: there are no constructors, no thread-local data and no addresses in data, and
every call to the C library goes through a slot of the offset table.
"""

from __future__ import annotations

import struct
from collections.abc import Collection, Sequence

from fusewright.runtime import elf
from fusewright.runtime.elf import ObjectFile, Relocation, Section
from fusewright.targets.cpu.export.relocations import MACHINES

_LIBRARIES = ("libm.so.6", "libpthread.so.0", "libdl.so.2", "libc.so.6")
_PAGE = 1 << 16  # the largest that Linux has
_IDENTITY = b"\x7fELF\x02\x01\x01\x03"  # 64 bits, little-endian, version 1, GNU
_SHARED_OBJECT, _FUNCTION = 3, 2
_LOAD, _DYNAMIC_SEGMENT, _STACK, _SEGMENTS = 1, 2, 0x6474E551, 4
_READ_WRITE, _READ_EXECUTE = 6, 5
_NEEDED, _TAGS = 1, 9  # how many tags there are besides the needed libraries

# Each section of the library, in order: its type, flags, linked section and size of an entry.
_SECTIONS = {
    ".hash": (elf.HASH, elf.ALLOC, ".dynsym", 4),
    ".dynsym": (elf.DYNSYM, elf.ALLOC, ".dynstr", elf.SYMBOL.size),
    ".dynstr": (elf.STRTAB, elf.ALLOC, "", 0),
    ".rela.dyn": (elf.RELA, elf.ALLOC, ".dynsym", elf.RELOCATION.size),
    ".text": (elf.PROGBITS, elf.ALLOC | elf.EXECUTE, "", 0),
    ".dynamic": (elf.DYNAMIC, elf.ALLOC | elf.WRITE, ".dynstr", elf.TAG.size),
    ".got": (elf.PROGBITS, elf.ALLOC | elf.WRITE, "", 8),
    ".bss": (elf.NOBITS, elf.ALLOC | elf.WRITE, "", 0),
}
_NUMBERS = {name: k for k, name in enumerate(("", *_SECTIONS))}

Definition = tuple[ObjectFile, elf.Symbol]


def link(objects: Sequence[bytes], exports: Sequence[str], unique: Collection[str] = ()) -> bytes:
    """Only the functions in `exports` are visible. A process has one of each that is `unique`."""
    return _Linker([elf.read_object(code) for code in objects], exports, unique).library()


class _Linker:
    def __init__(
        self, files: Sequence[ObjectFile], exports: Sequence[str], unique: Collection[str]
    ) -> None:
        self.files, self.unique, self.machine = files, unique, MACHINES[files[0].machine]
        self.globals = {
            symbol.name: (file, symbol)
            for file in files
            for symbol in file.symbols
            if symbol.section and symbol.binding != elf.LOCAL
        }
        indirect = [
            self._definition(file, relocation.symbol)
            for file in files
            for relocation in file.relocations
            if relocation.type in self.machine.indirect
        ]
        self.slots = {definition: k for k, definition in enumerate(dict.fromkeys(indirect))}
        imports = [symbol.name for _, symbol in self.slots if not symbol.section]
        self.names = ["", *dict.fromkeys((*imports, *exports))]
        self.strings = "\0".join((*self.names, *_LIBRARIES, *_SECTIONS, "")).encode()
        self.sections: dict[str, Section] = {}
        self.places: dict[tuple[ObjectFile, int], int] = {}  # the address of each input section
        self._lay_out()

    def library(self) -> bytes:
        image = bytearray(self.sections[".bss"].offset)
        contents = {
            ".hash": self._hash(),
            ".dynsym": b"".join(map(self._symbol, self.names)),
            ".dynstr": self.strings,
            ".rela.dyn": b"".join(map(self._slot_filler, self.slots)),
            ".dynamic": self._tags(),
        }
        pieces = [(0, self._headers(len(image)))]
        pieces += [(self.sections[name].offset, content) for name, content in contents.items()]
        for (file, number), address in self.places.items():
            if (section := file.sections[number]).type != elf.NOBITS:
                pieces.append((address, file.content(section)))
        for offset, content in pieces:
            image[offset : offset + len(content)] = content
        for file in self.files:
            for relocation in file.relocations:
                self._relocate(image, file, relocation)
        table = (elf.SECTION.pack(*section) for section in self.sections.values())
        return b"".join((image, bytes(elf.SECTION.size), *table))

    def _lay_out(self) -> None:
        """What is read-only lies in memory as in the file, and the rest one page further on."""
        sizes = {
            ".hash": 4 * (3 + len(self.names)),
            ".dynsym": elf.SYMBOL.size * len(self.names),
            ".dynstr": len(self.strings),
            ".rela.dyn": elf.RELOCATION.size * len(self.slots),
            ".dynamic": elf.TAG.size * (len(_LIBRARIES) + _TAGS),
            ".got": 8 * len(self.slots),
        }
        end = elf.HEADER.size + _SEGMENTS * elf.SEGMENT.size
        for name, (type, flags, linked, entry_size) in _SECTIONS.items():
            offset = _aligned(end, 8)
            address = offset + _PAGE * bool(flags & elf.WRITE)
            size = sizes[name] if name in sizes else self._gather(name, address)
            first_global = int(type == elf.DYNSYM)
            where = (address, offset, size, _NUMBERS[linked], first_global, 8, entry_size)
            self.sections[name] = Section(self._string(name), type, flags, *where)
            end = offset + size

    def _gather(self, name: str, start: int) -> int:
        """Places the input sections that belong in one of ours, and gives its size."""
        end = start
        for file in self.files:
            for number, section in file.sections.items():
                if _home(section) == name:
                    self.places[file, number] = _aligned(end, section.align or 1)
                    end = self.places[file, number] + section.size
        return end - start

    def _string(self, text: str) -> int:
        return self.strings.index(f"{text}\0".encode())

    def _definition(self, file: ObjectFile, symbol: elf.Symbol) -> Definition:
        return (file, symbol) if symbol.section else self.globals.get(symbol.name, (file, symbol))

    def _address(self, definition: Definition) -> int:
        file, symbol = definition
        if not symbol.section:
            raise RuntimeError(f"generated code refers to {symbol.name} without a slot")
        return self.places[file, symbol.section] + symbol.value

    def _slot(self, definition: Definition) -> int:
        return self.sections[".got"].address + 8 * self.slots[definition]

    def _relocate(self, image: bytearray, file: ObjectFile, relocation: Relocation) -> None:
        definition, type = self._definition(file, relocation.symbol), relocation.type
        if type in self.machine.indirect:
            patch, target = self.machine.indirect[type], self._slot(definition)
        elif type in self.machine.direct:
            patch, target = self.machine.direct[type], self._address(definition)
        else:
            raise RuntimeError(f"generated code has a relocation of the unknown type {type}")
        place = self.places[file, relocation.section] + relocation.offset
        (word,) = struct.unpack_from("<I", image, place)
        struct.pack_into("<I", image, place, patch(word, target + relocation.addend, place))

    def _slot_filler(self, definition: Definition) -> bytes:
        slot, (_, symbol) = self._slot(definition), definition
        if symbol.section and symbol.name not in self.unique:
            return elf.RELOCATION.pack(slot, self.machine.rebase, 0, self._address(definition))
        return elf.RELOCATION.pack(slot, self.machine.bind, self.names.index(symbol.name), 0)

    def _symbol(self, name: str) -> bytes:
        if not name:
            return bytes(elf.SYMBOL.size)
        info = (elf.UNIQUE if name in self.unique else elf.GLOBAL) << 4 | _FUNCTION
        where = 0, 0, 0
        if definition := self.globals.get(name):
            where = _NUMBERS[".text"], self._address(definition), definition[1].size
        return elf.SYMBOL.pack(self._string(name), info, 0, *where)

    def _hash(self) -> bytes:
        """So few names need only one bucket, whose chain runs from the last to the first."""
        count = len(self.names)
        return struct.pack(f"<{3 + count}I", 1, count, count - 1, 0, *range(count - 1))

    def _tags(self) -> bytes:
        hashes, symbols, strings, fillers, *_ = self.sections.values()
        tags = [
            *((_NEEDED, self._string(library)) for library in _LIBRARIES),
            (4, hashes.address),  # HASH
            (5, strings.address),  # STRTAB
            (6, symbols.address),  # SYMTAB
            (7, fillers.address),  # RELA
            (8, fillers.size),  # RELASZ
            (9, fillers.entry_size),  # RELAENT
            (10, strings.size),  # STRSZ
            (11, symbols.entry_size),  # SYMENT
            (0, 0),
        ]
        return b"".join(elf.TAG.pack(*tag) for tag in tags)

    def _headers(self, section_table: int) -> bytes:
        code, tags, zeros = (self.sections[name] for name in (".text", ".dynamic", ".bss"))
        constant, stored = code.offset + code.size, zeros.offset - tags.offset
        writable = _READ_WRITE, tags.offset, tags.address, tags.address
        segments = [
            (_LOAD, _READ_EXECUTE, 0, 0, 0, constant, constant, _PAGE),
            (_LOAD, *writable, stored, stored + zeros.size, _PAGE),
            (_DYNAMIC_SEGMENT, *writable, tags.size, tags.size, 8),
            (_STACK, _READ_WRITE, 0, 0, 0, 0, 0, 16),  # or the loader makes stacks executable
        ]
        header = elf.HEADER.pack(
            *(_IDENTITY, _SHARED_OBJECT, self.files[0].machine, 1, 0),
            *(elf.HEADER.size, section_table, 0, elf.HEADER.size),
            *(elf.SEGMENT.size, _SEGMENTS, elf.SECTION.size, len(_NUMBERS), _NUMBERS[".dynstr"]),
        )
        return header + b"".join(elf.SEGMENT.pack(*segment) for segment in segments)


def _home(section: Section) -> str:
    if section.type == elf.NOBITS:
        return ".bss"
    if section.flags & elf.WRITE:
        raise RuntimeError("generated code has writable data that does not start as zeros")
    return ".text"


def _aligned(number: int, alignment: int) -> int:
    return number + -number % alignment
