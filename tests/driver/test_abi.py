"""python/apex/_abi.py says what the headers in csrc/include/apex say."""

import ctypes
import re
import runpy
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
ABI = runpy.run_path(str(CHECKOUT / "python/apex/_abi.py"))
HEADERS = re.sub(
    r"/\*.*?\*/|\bconst\b",
    "",
    "".join(path.read_text() for path in (CHECKOUT / "csrc/include/apex").glob("*.h")),
    flags=re.DOTALL,
)
TYPES = {
    "int32_t": ctypes.c_int32,
    "int64_t": ctypes.c_int64,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    **{f"Apex{name}": struct for name, struct in ABI["STRUCTS"].items()},
}


def fields_of(body):
    for kind, declarators in re.findall(r"(\w+)([^;]+);", body):
        for star, name, length in re.findall(r"(\*?)\s*(\w+)(?:\[(\d+)])?", declarators):
            element = ctypes.c_void_p if star else TYPES[kind]
            yield name, element * int(length) if length else element


def parameters_of(text):
    for kind, star in re.findall(r"(\w+)(\*?) \w+", text):
        if star:
            yield ctypes.POINTER(TYPES[kind]) if kind.startswith("Apex") else ctypes.c_void_p
        else:
            yield TYPES[kind]


def test_the_structs_have_the_same_fields():
    found = re.findall(r"typedef struct \{(.*?)\} Apex(\w+);", HEADERS, re.DOTALL)
    assert {name: list(fields_of(body)) for body, name in found} == {
        name: struct._fields_ for name, struct in ABI["STRUCTS"].items()
    }


def test_the_entry_points_have_the_same_parameters():
    found = re.findall(r"APEX_API int32_t (\w+)\(ApexQueue queue,(.*?)\);", HEADERS, re.DOTALL)
    assert {name: tuple(parameters_of(text)) for name, text in found} == ABI["ENTRY_POINTS"]


def test_the_constants_are_the_same():
    limits = "DENSE_MOST_ROWS", "ADD_NORM_MOST_COLS", "PEER_HANDLE_BYTES", "PEER_HEADER_BYTES"
    for name in ("F32", "F16", "BF16", "F64", "SILU", "GELU", "GELU_TANH", *limits):
        assert float(re.search(rf"APEX_{name}[ =(]+([-\d.]+)", HEADERS)[1]) == ABI[name]
