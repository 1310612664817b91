"""A project whose recipes have the names that wheels are made of, and an index of torch.

Its libraries are a line of C each.
"""

import zipfile
from html import escape

from apex_channel.util.files import sha256
from toy import CHECKOUT, Toy
from wheelhouse import write_sources, write_wheel

RECIPE = """\
package: {name: NAME, version: "1.0"}
source: [{path: ../../source/NAME}]
build:
  string: ${{ SUBJECT }}_h${{ env.get("DIGEST") }}
  script:
    - bash -eu make.sh ${{ SUBJECT }}
  dynamic_linking: {binary_relocation: false}
"""
HOST = """\
requirements:
  run: [__glibc >=2.17]
"""
MODULES = """\
  noarch: generic
requirements:
  run:
    - libapex-cpu ==1.0 *_h${{ env.get("DIGEST_LIBAPEX_CPU") }}
    - if: toolkit != "cpu"
      then: libapex ==1.0 *_h${{ env.get("DIGEST_LIBAPEX") }}
about: {license_file: LICENSE}
tests:
  - requirements:
      run: [python, pytest]
    script:
      - test -z "$FAIL_IN_CONDA"
"""
COMPILE = """\
mkdir -p "$PREFIX/lib"
unset LD_RUN_PATH
for name in NAMES; do /usr/bin/gcc -shared -fPIC code.c -o "$PREFIX/lib/$name"; done"""
SMOKE = """\
import ctypes, os, pathlib, apex, torch

def test_it():
    library = ctypes.CDLL(str(pathlib.Path(apex.__file__).parent / "lib/libapex-cpu.so.1"))
    assert library.apex_abi_version() == 1
    assert torch.__version__ != os.environ.get("FAIL_BESIDE")
"""
# The toy index has this in the place of pytest.
PYTEST = """\
import pathlib
from apex.tests.test_smoke import test_it
test_it()
pathlib.Path("junit.xml").write_text("<testsuite><testcase/></testsuite>")
"""
METADATA = "Metadata-Version: 2.4\nName: apex\nVersion: 1.0\nRequires-Python: >=3.9\n"
SITE = "source/apex/site-packages"


def torch_module(version):
    return f"__version__ = {version!r}\nclass version: hip = None\n"


def create(root):
    toy = Toy(root)
    toy.write("variants/cpu.yaml", "toolkit: cpu\npytorch: 2.9\n")
    toy.write(
        "variants/cuda129.yaml", "toolkit: cuda129\npytorch: 2.9\ncuda_compiler_version: 12.9"
    )
    toy.write("variants/rocm63.yaml", "toolkit: rocm63\npytorch: 2.7\nrocm_version: 6.3")
    recipes = {
        "libapex": ("toolkit", '  skip: toolkit == "cpu"\n' + HOST),
        "libapex-cpu": ("'any'", HOST),
        "apex": ("toolkit", MODULES),
    }
    for name, (subject, rest) in recipes.items():
        text = RECIPE.replace("DIGEST", f"DIGEST_{name.upper().replace('-', '_')}")
        toy.write(
            f"recipes/{name}/recipe.yaml",
            text.replace("NAME", name).replace("SUBJECT", subject) + rest,
        )
    libraries = {"libapex": "libapex.so.1", "libapex-cpu": "libapex-cpu.so.1 libapex-binding.so"}
    for name, files in libraries.items():
        toy.write(f"source/{name}/code.c", "int apex_abi_version() { return 1; }")
        toy.set_build(name, COMPILE.replace("NAMES", files))
    toy.set_build("apex", 'cp -r site-packages "$PREFIX"')
    toy.write(f"{SITE}/apex/__init__.py", "")
    toy.write(f"{SITE}/apex/tests/__init__.py", "")
    toy.write(f"{SITE}/apex/tests/test_smoke.py", SMOKE)
    toy.write(f"{SITE}/apex/_build.py", (CHECKOUT / "python/apex/_build.py").read_text())
    toy.write(f"{SITE}/apex-1.0.dist-info/METADATA", METADATA)
    toy.write(f"{SITE}/apex-1.0.dist-info/WHEEL", "")
    toy.write(f"{SITE}/apex-1.0.dist-info/direct_url.json", "{}")
    toy.write("source/apex/LICENSE", "The licence")
    write_sources(toy, "1.0")
    return toy


def publish(index, name, version, python=">=3.9"):
    """Adds a release to a simple index, with its hash."""
    wheel = write_wheel(index / name, version, name, python, content=f"\n{torch_module(version)}")
    if name == "pytest":
        with zipfile.ZipFile(wheel, "a") as archive:
            archive.writestr("pytest/__main__.py", PYTEST)
    link = f'href="{wheel.name}#sha256={sha256(wheel)}" data-requires-python="{escape(python)}"'
    with (index / name / "index.html").open("a") as page:
        print(f"<a {link}>{wheel.name}</a>", file=page)
    return wheel
