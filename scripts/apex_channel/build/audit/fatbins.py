"""Lists the GPU code that nvcc and clang embed in a host binary, from its headers alone.

Each compilation unit adds one container to a section, and the linker pads between them with
zeros. Malformed input raises ValueError.
"""

import re
import struct
from dataclasses import dataclass
from typing import Any

from apex_channel.plan.promises import hip_target

FATBIN_MAGIC = 0xBA55ED50
FATBIN = struct.Struct("<I2xHQ")  # magic, header size, size of the entries
ENTRY = struct.Struct("<H2xIQ12xI8xQ")  # kind, header size, payload size, architecture, flags
KINDS = {1: "compute", 2: "sm", 8: "lto"}
SUFFIXES = {1 << 20: "a", 1 << 21: "f"}
# The record by which a fatbin is registered at load time: magic, version, two pointers.
WRAPPER = struct.Struct("<4xI16x")
DEVICE_LINKED = 2

BUNDLE_MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"
COMPRESSED_BUNDLE_MAGIC = b"CCOB"
BUNDLE = struct.Struct("<24xQ")  # number of entries
BUNDLE_ENTRY = struct.Struct("<QQQ")  # offset, size, length of the identifier that follows

NOT_PADDING = re.compile(rb"[^\0]")


@dataclass(frozen=True)
class Unit:
    code: frozenset[str]  # sm_90, compute_90 (PTX), gfx90a
    device_linked: bool = False  # the output of nvcc's device link, which never holds PTX


def cuda_units(section: bytes, wrappers: bytes = b"") -> list[Unit]:
    fatbins = []
    position = 0
    while found := NOT_PADDING.search(section, position):
        magic, header_size, size = _unpack(FATBIN, section, found.start())
        start = found.start() + header_size
        position = start + size
        if magic != FATBIN_MAGIC or header_size < FATBIN.size or position > len(section):
            raise ValueError(f"no whole CUDA fatbin at byte {found.start()} of .nv_fatbin")
        fatbins.append(_fatbin_code(section[start:position]))
    versions = [version for (version,) in WRAPPER.iter_unpack(wrappers)]
    # Both sections are in the order of the linker's inputs.
    if len(versions) != len(fatbins):
        return [Unit(code) for code in fatbins]
    return [Unit(code, v == DEVICE_LINKED) for code, v in zip(fatbins, versions, strict=True)]


def _fatbin_code(entries: bytes) -> frozenset[str]:
    code = set()
    position = 0
    while position < len(entries):
        kind, header_size, size, architecture, flags = _unpack(ENTRY, entries, position)
        position += header_size + size
        if header_size < ENTRY.size or position > len(entries):
            raise ValueError("an entry of a CUDA fatbin has a wrong size")
        suffix = "".join(letter for flag, letter in SUFFIXES.items() if flags & flag)
        code.add(f"{KINDS.get(kind, f'kind{kind}')}_{architecture}{suffix}")
    return frozenset(code)


def hip_units(section: bytes) -> list[Unit]:
    units = []
    end = 0
    while found := NOT_PADDING.search(section, end):
        start = found.start()
        if section.startswith(COMPRESSED_BUNDLE_MAGIC, start):
            raise ValueError("a HIP bundle is compressed; compile it without --offload-compress")
        if not section.startswith(BUNDLE_MAGIC, start):
            raise ValueError(f"no HIP bundle at byte {start} of .hip_fatbin")
        (count,) = _unpack(BUNDLE, section, start)
        position = end = start + BUNDLE.size
        code = set()
        for _ in range(count):
            offset, size, length = _unpack(BUNDLE_ENTRY, section, position)
            position += BUNDLE_ENTRY.size + length
            end = max(end, position, start + offset + size)
            if end > len(section):
                raise ValueError("an entry of a HIP bundle has a wrong size")
            # Such as hipv4-amdgcn-amd-amdhsa--gfx90a:xnack-
            identifier = section[position - length : position].decode("ascii")
            _, is_gpu, target = identifier.partition("-gfx")
            if is_gpu and size:
                code.add(hip_target(f"gfx{target}"))
        units.append(Unit(frozenset(code)))
    return units


def _unpack(layout: struct.Struct, data: bytes, position: int) -> tuple[Any, ...]:
    if position + layout.size > len(data):
        raise ValueError("a header of its GPU code is cut short")
    return layout.unpack_from(data, position)
