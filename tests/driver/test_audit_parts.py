"""The parts of the audit that need no compiler: promises, GPU containers and version floors."""

import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rattler import Version

from apex_channel.build.audit.fatbins import cuda_units, hip_units
from apex_channel.build.audit.symbol_too_new import first_release, floor_of
from apex_channel.plan.promises import read_promises
from apex_channel.util.errors import InputError

seeded = settings(derandomize=True, deadline=None, database=None)
CUDA_ENTRIES = st.tuples(
    st.sampled_from(["sm", "compute"]),
    st.integers(50, 121),
    st.sampled_from(["", "a", "f"]),
    st.binary(max_size=40),
)
HIP_TARGETS = st.sampled_from(["gfx90a", "gfx90a:sramecc+:xnack-", "gfx1100", "gfx10-3-generic"])


def fatbin(entries):
    body = b""
    for kind, architecture, suffix, payload in entries:
        flags = 0x2011 | {"": 0, "a": 0x100000, "f": 0x200000}[suffix]
        head = struct.pack("<HHIQ", {"compute": 1, "sm": 2}[kind], 0x101, 80, len(payload))
        body += (head + struct.pack("<12xI8xQ", architecture, flags)).ljust(80, b"\0") + payload
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body


def bundle(targets):
    """Each code object holds the magic of a bundle, which must not be taken for one."""
    magic = b"__CLANG_OFFLOAD_BUNDLE__"
    entries = [("host-x86_64-unknown-linux--", 0)]
    entries += [(f"hipv4-amdgcn-amd-amdhsa--{target}", len(magic)) for target in targets]
    head = magic + struct.pack("<Q", len(entries))
    for name, size in entries:
        head += struct.pack("<QQQ", 512, size, len(name)) + name.encode()
    return head.ljust(512, b"\0") + magic


@seeded
@given(st.lists(st.lists(CUDA_ENTRIES, max_size=4), max_size=4), st.integers(0, 9))
def test_fatbins_are_read_unit_by_unit(units, padding):
    section = b"".join(fatbin(entries) + bytes(padding) for entries in units)
    expected = [{f"{kind}_{number}{suffix}" for kind, number, suffix, _ in u} for u in units]
    assert [unit.code for unit in cuda_units(section)] == expected


@seeded
@given(st.lists(st.lists(HIP_TARGETS, min_size=1, max_size=4), max_size=4), st.integers(0, 9))
def test_bundles_are_read_unit_by_unit(units, padding):
    section = b"".join(bundle(targets) + bytes(padding) for targets in units)
    expected = [read_promises({"gpu_code": ";".join(targets)}).gpu_code for targets in units]
    assert [unit.code for unit in hip_units(section)] == expected


@pytest.mark.parametrize(
    ("read", "whole"),
    [(cuda_units, fatbin([("sm", 90, "", b"code")])), (hip_units, bundle(["gfx90a"]))],
    ids=["cuda", "hip"],
)
def test_a_container_that_is_cut_short_is_refused(read, whole):
    for length in range(1, len(whole)):
        with pytest.raises(ValueError, match=r"cut short|no whole|wrong size|no HIP bundle"):
            read(whole[:length])


def test_a_compressed_bundle_names_the_flag():
    with pytest.raises(ValueError, match="without --offload-compress"):
        hip_units(b"CCOB" + bytes(40))


@pytest.mark.parametrize(
    ("stated", "code"),
    [
        ("60-real; 90a-virtual;120;", {"sm_60", "compute_90a", "sm_120", "compute_120"}),
        (90, {"sm_90", "compute_90"}),
        ("gfx90a:xnack-:sramecc+", {"gfx90a:sramecc+:xnack-"}),
        ("", set()),
        (None, None),
    ],
)
def test_gpu_code_is_written_as_for_cmake(stated, code):
    assert read_promises({"gpu_code": stated}).gpu_code == code


@pytest.mark.parametrize(
    ("promises", "message"),
    [
        ({"export": []}, 'Did you mean "exports"'),
        ({7: []}, "The keys are gpu_code, exports, provided_by_host"),
        ({"exports": "apex_*"}, "Write a list of strings"),
        ({"provided_by_host": [1]}, "Write a list of strings"),
        ({"gpu_code": ["90"]}, "Write one string"),
        ({"gpu_code": 9.0}, "Write one string"),
        ({"gpu_code": "80;native"}, '"native" is not a GPU architecture'),
        (["exports"], "Write a mapping"),
    ],
)
def test_a_wrong_promise_names_its_remedy(promises, message):
    with pytest.raises(InputError, match=message):
        read_promises(promises)


@pytest.mark.parametrize(
    ("specs", "floor"),
    [
        (["x >=2.17,<3.0.a0"], "2.17"),
        (["x", "x >=12", "x >=9.4"], "12"),
        (["x 14.*"], "14"),
        (["x 14.2.0 h123_1"], "14.2.0"),
        (["x >=13|11.*"], "11"),
        (["x >12"], "12.0.1"),
        (["x <15"], None),
        (["x"], None),
        ([], None),
    ],
)
def test_the_floor_is_the_oldest_admitted_version(specs, floor):
    assert str(floor_of(specs)) == str(floor)


@pytest.mark.parametrize(
    ("version", "release"),
    [
        ("GLIBC_2.2.5", "2.2.5"),
        ("GLIBC_ABI_DT_RELR", "2.36"),
        ("GLIBCXX_3.4", "4"),
        ("GLIBCXX_3.4.9", "4"),
        ("GLIBCXX_3.4.29", "11"),
        ("CXXABI_1.3.15", "14"),
        ("GCC_7.0.0", "7"),
    ],
)
def test_a_symbol_version_has_a_first_release(version, release):
    assert first_release(version) == Version(release)


def test_an_unknown_symbol_version_is_newer_than_all_known():
    assert first_release("GLIBCXX_3.4.99") > first_release("GLIBCXX_3.4.36")
