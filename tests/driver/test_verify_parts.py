import html
import re
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from apex_channel.channel.variant import Variant, variant_of
from apex_channel.cli import verify_reports as reports
from apex_channel.testing.verifier import Trial, modules_in
from apex_channel.util.errors import SuiteError

VARIANT = Variant({"toolkit": "cpu", "pytorch": "2.10"})
TEXT = st.text(st.characters() | st.sampled_from("`<>&*_[]\\\n\x1b\ud800"), min_size=1)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        ("cpu_pytorch210_h1a2b3c4d_0", ("cpu-pytorch2.10", None, None)),
        ("cuda118_pytorch25_h1a2b3c4d_218", ("cuda118-pytorch2.5", "11.8", None)),
        ("rocm63_pytorch28_h1a2b3c4d_8", ("rocm63-pytorch2.8", None, "6.3")),
        ("rocm7_pytorch212_h1a2b3c4d_0", ("rocm7-pytorch2.12", None, "7.0")),
        ("cuda129_2.10_h1a2b3c4d", ("cuda129-pytorch2.10", "12.9", None)),
        ("pytorch210_h1a2b3c4d_0", None),
        ("cuda129_h12345678_0", None),
        ("h1a2b3c4d_210", None),
    ],
)
def test_a_build_string_names_its_variant(build, expected):
    found = variant_of(build)
    assert (found and (found.id, found.cuda, found.rocm)) == expected


def test_modules_are_found_among_a_packages_files():
    files = ["a/__init__.py", "a/b/c.py", "d.cpython-313-x86_64-linux-gnu.so", "e.abi3.so"]
    files += ["a/lib/libx.so", "a/__pycache__/x.cpython-313.pyc", "a/2d.py", "a-1.dist-info/x.py"]
    paths = ["share/x.py", *(f"lib/python3.13/site-packages/{file}" for file in files)]
    assert modules_in(paths) == ["a", "a.b.c", "d", "e"]


@given(TEXT)
def test_any_text_leaves_the_junit_report_readable(text):
    trial = Trial(
        "3.13", variant=VARIANT, error=SuiteError(text), collect_env=text, imports={"a": text}
    )
    root = ElementTree.fromstring(reports.junit([trial], {"Host": text}))
    assert (root.get("tests"), root.get("failures")) == ("2", "2")


@given(TEXT.filter(lambda text: not re.search("[\ud800-\udfff]", text)))
def test_any_text_stays_text_in_the_summary(text):
    summary = reports.markdown(
        [Trial(variant=VARIANT, error=SuiteError(text))], {"Host": text}
    ).decode()
    shown = summary.split("\n")[2].removeprefix("- Host: ")
    assert not re.search(r"[<>`*\[\]]", re.sub(r"\\.", "", shown))
    assert html.unescape(re.sub(r"\\(.)", r"\1", shown)) == " ".join(text.split())
    fence, _, block = summary.partition(f"## {VARIANT.id} failed\n\n")[2].partition("\n")
    assert fence not in text and block == f"{text.rstrip()}\n{fence}\n"


@pytest.mark.parametrize(
    ("build", "flavour"),
    [
        ("rocm63_pytorch29", "rocm6.3"),
        ("rocm7_pytorch210", "rocm7.1"),
        ("rocm7_pytorch214", "rocm7.2"),
        ("rocm7_pytorch215", "rocm10.0"),
    ],
)
def test_a_rocm_variant_knows_the_index_of_its_pytorch(build, flavour):
    assert variant_of(build).rocm_flavour == flavour
