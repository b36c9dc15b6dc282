"""Looking at the code that LLVM generates."""

import struct

import tensmith
from tensmith.backends.llvm.codegen import generate
from tensmith.backends.registry import source_of
from tensmith.driver import lower_module
from tensmith.options import Options


def llvm_of(module, target="x86-64-v3"):
    options = Options("default", target)
    return source_of(lower_module(module, options), options.target)


def assembly(text, target, **given):
    options = Options(machine=target, **given)
    ir = source_of(lower_module(tensmith.parse(text), options), options.target)
    return generate(ir, options.target, assembly=True).decode()


def undefined_symbols(executable):
    return set().union(*map(_undefined_in, executable.objects.values()))


def _undefined_in(elf):
    """Of a little-endian ELF64 object."""
    (table,), (count,) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<H", elf, 0x3C)
    sections = [struct.unpack_from("<4xI16xQQI", elf, table + 64 * at) for at in range(count)]
    ((_, start, size, link),) = (section for section in sections if section[0] == 2)  # SHT_SYMTAB
    strings = elf[sections[link][1] :]
    symbols = struct.iter_unpack("<I2xH16x", elf[start : start + size])
    return {strings[at : strings.index(0, at)].decode() for at, home in symbols if at and not home}
