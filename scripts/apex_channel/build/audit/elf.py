"""What the checks need to know of one ELF file, read by pyelftools."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile

from apex_channel.build.audit.fatbins import Unit, cuda_units, hip_units
from apex_channel.plan.promises import Promises

GPU_MACHINES = ("EM_CUDA", "EM_AMDGPU")
# The linker and the C runtime define these in any library.
LINKER_SYMBOLS = frozenset({"_init", "_fini", "_edata", "_end", "__bss_start"})
VERSION_ENTRY_SIZE = 16


class Damaged(Exception):
    """The message names the file, and says what could not be read."""


@dataclass(frozen=True)
class Binary:
    path: str  # relative to the prefix
    needed: tuple[str, ...]
    search_paths: tuple[tuple[str, str], ...]  # ("RPATH" or "RUNPATH", folder)
    versions: dict[str, tuple[str, ...]]  # the symbol versions asked of each library
    exports: tuple[str, ...]
    gpu_units: tuple[Unit, ...]
    machine: str  # as uname names it
    page_size: int  # the largest that it can be loaded with
    imports: tuple[str, ...] = ()  # the undefined symbols that it cannot do without, less glibc's


def is_elf(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as stream:
        return stream.read(4) == b"\x7fELF"


def read_binary(prefix: Path, path: str, promises: Promises) -> Binary | None:
    """None for what the host does not load. Symbols and GPU code are read only if promised."""
    with (prefix / path).open("rb") as stream:
        try:
            elf: Any = ELFFile(stream)
            if elf["e_type"] not in ("ET_DYN", "ET_EXEC") or elf["e_machine"] in GPU_MACHINES:
                return None
            return _read(elf, path, promises)
        # On bad input pyelftools raises whatever its parsing runs into.
        except Exception as error:
            cause = str(error) or type(error).__name__
            raise Damaged(f"{path} cannot be read as an ELF file: {cause}.") from error


def _read(elf: Any, path: str, promises: Promises) -> Binary:
    sections = list(elf.iter_sections())
    if not sections:
        raise ValueError("it has no section headers")
    for section in sections:
        end = section["sh_offset"] + section["sh_size"]
        if section["sh_type"] != "SHT_NOBITS" and end > elf.stream_len:
            raise ValueError(f"section {section.name} runs past the end of the file")

    tags = [tag for table in elf.iter_sections("SHT_DYNAMIC") for tag in table.iter_tags()]
    search_paths = [
        (kind, folder)
        for kind in ("RPATH", "RUNPATH")
        for tag in tags
        # The loader ignores an empty list, but not an empty entry of a longer one.
        if (folders := getattr(tag, kind.lower(), ""))
        for folder in folders.split(":")
    ]
    is_program = any(section.name == ".interp" for section in sections)
    return Binary(
        path=path,
        machine=str(elf["e_machine"]).removeprefix("EM_").lower(),
        page_size=min((one["p_align"] for one in elf.iter_segments("PT_LOAD")), default=0),
        needed=tuple(tag.needed for tag in tags if tag["d_tag"] == "DT_NEEDED"),
        search_paths=tuple(search_paths),
        versions=dict(_versions(elf)),
        exports=tuple(_exports(elf)) if promises.exports is not None and not is_program else (),
        gpu_units=tuple(_gpu_units(elf)) if promises.gpu_code is not None else (),
        imports=tuple(_imports(elf)) if promises.imports is not None else (),
    )


def _versions(elf: Any) -> Iterator[tuple[str, tuple[str, ...]]]:
    for table in elf.iter_sections("SHT_GNU_verneed"):
        room = table["sh_size"] // VERSION_ENTRY_SIZE
        for library, versions in table.iter_versions():
            # A wrong count would have pyelftools read one entry billions of times.
            room -= 1 + library["vn_cnt"]
            if room < 0:
                raise ValueError("its table of symbol versions overflows")
            yield library.name, tuple(version.name for version in versions)


def _exports(elf: Any) -> Iterator[str]:
    for table in elf.iter_sections("SHT_DYNSYM"):
        for symbol in table.iter_symbols():
            # An absolute symbol at address 0 is the name of a version.
            names_version = symbol["st_shndx"] == "SHN_ABS" and not symbol["st_value"]
            if (
                symbol["st_shndx"] != "SHN_UNDEF"
                and symbol["st_info"]["bind"] != "STB_LOCAL"
                and symbol["st_other"]["visibility"] not in ("STV_HIDDEN", "STV_INTERNAL")
                and symbol.name not in LINKER_SYMBOLS
                and not names_version
            ):
                yield symbol.name


def _imports(elf: Any) -> Iterator[str]:
    of_glibc = {
        version["vna_other"]
        for table in elf.iter_sections("SHT_GNU_verneed")
        for _, versions in table.iter_versions()
        for version in versions
        if version.name.startswith("GLIBC_")
    }
    versions = next(elf.iter_sections("SHT_GNU_versym"), None)
    for table in elf.iter_sections("SHT_DYNSYM"):
        for number, symbol in enumerate(table.iter_symbols()):
            is_needed = (
                symbol["st_shndx"] == "SHN_UNDEF" and symbol["st_info"]["bind"] == "STB_GLOBAL"
            )
            if is_needed and not (versions and versions.get_symbol(number)["ndx"] in of_glibc):
                yield symbol.name


def _gpu_units(elf: Any) -> list[Unit]:
    def content(name: str) -> bytes:
        section = elf.get_section_by_name(name)
        return section.data() if section and section["sh_type"] != "SHT_NOBITS" else b""

    cuda = cuda_units(content(".nv_fatbin"), content(".nvFatBinSegment"))
    return cuda + hip_units(content(".hip_fatbin"))
