"""What the tests of the three builders share."""

import functools
import json
import re
import shutil
import tempfile
from pathlib import Path

from rattler import MatchSpec
from rattler.package_streaming import extract

from apex_channel.net.solver import Solver
from apex_channel.net.tools import BUILDERS, Tools
from toy import CHECKOUT, Toy

META_YAML = """\
package:
  name: {name}
  version: "1.0"
source:
  path: ../../source/{name}
build:
  string: {{{{ {subject} }}}}_h{{{{ environ["{digest}"] }}}}
  script:
    - mkdir -p $PREFIX/share
    - bash make.sh {{{{ {subject} }}}} > $PREFIX/share/{name}.txt
"""
KERNEL = """\
  skip: true  # [toolkit == "cpu"]
requirements:
  run:
    - __cuda >=12
"""
APP = """\
  noarch: generic
requirements:
  run:
    - glue ==1.0 *_h{{ environ["DIGEST_GLUE"] }}
    - kernel ==1.0 *_h{{ environ.get("DIGEST_KERNEL") }}  # [toolkit != "cpu"]
test:
  requires:
    - only-on-this-mirror
  commands:
    - cat $PREFIX/share/only-on-this-mirror.txt $PREFIX/share/glue.txt
"""
# A byte-order mark, CRLF, 2.10 unquoted, single values and flow lists.
TYPED_VARIANTS = {
    "cpu.yaml": "\ufefftoolkit: cpu\r\npytorch: 2.10\r\n",
    "cuda129.yaml": "\ufeff{toolkit: [cuda129], pytorch: [2.10],\r\n cuda_compiler_version: 12.9}",
}


def toy_in_both_forms(root):
    toy = Toy.create(root)
    recipes = {"kernel": ("toolkit", KERNEL), "glue": ("pytorch", "")}
    recipes["app"] = ("toolkit ~ '_' ~ pytorch", APP)
    for name, (subject, rest) in recipes.items():
        text = META_YAML.format(name=name, subject=subject, digest=f"DIGEST_{name.upper()}")
        toy.write(f"recipes/{name}/meta.yaml", text + rest)
    for name, text in TYPED_VARIANTS.items():
        (root / "variants" / name).write_bytes(text.encode())
    return toy


@functools.cache
def installed(builder: str) -> Path:
    """Installs a builder from the real channel, as a test's own mirror could not."""
    program = Tools(Solver()).program(builder)
    return program if builder == BUILDERS[0] else program.parent


def real_project(root: Path) -> Toy:
    """A copy of this project that compiles for one GPU architecture."""
    for folder in ("addons", "csrc", "python", "recipes", "sdist", "tests/suite", "variants"):
        shutil.copytree(CHECKOUT / folder, root / folder)
    shutil.copy(CHECKOUT / "LICENSE", root)
    lines = (root / "variants/cuda129.yaml").read_text().splitlines()
    kept = [line for line in lines if not line.startswith("cuda_architectures:")]
    project = Toy(root)
    project.write("variants/cuda129.yaml", "\n".join([*kept, "cuda_architectures: 90-real\n"]))
    return project


def unpack(package: Path) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        extract(package, Path(folder))
        files = filter(Path.is_file, Path(folder).rglob("*"))
        return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def published(project: Toy) -> dict[tuple[str, str], dict[str, bytes]]:
    """The files of each published package, by its name and its build string less the digest."""
    packages = {}
    for path in (project.output / "apex-channel").glob("*/*.conda"):
        files = unpack(path)
        index = json.loads(files["info/index.json"])
        packages[index["name"], re.sub(r"_?h[0-9a-f]{8}", "", index["build"])] = files
    return packages


def canonical(spec: str) -> str:
    """One spelling for specs that mean the same."""
    return str(MatchSpec(spec))
