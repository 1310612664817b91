"""Conda packages that hold little more than their metadata, for questions to a solver."""

import io
import json
import tarfile
from concurrent.futures import ThreadPoolExecutor

from apex_channel.net.solver import Solver
from apex_channel.net.tools import Tools
from apex_channel.plan.renders import Renderer
from apex_channel.plan.variant_files import load_variants
from apex_channel.util.layout import Project
from apex_channel.util.memo import Memo
from bare_channels import update_indexes
from toy import CHECKOUT

EARLIER, LATER = 1_700_000_000_000, 1_700_000_600_000


def add_package(
    channel, name, version, build="0", number=0, depends=(), constrains=(), at=EARLIER, files=None
):
    """`files` maps paths to text. The channel is left to be indexed."""
    index = {"name": name, "version": version, "build": build, "build_number": number}
    index |= {"depends": depends, "constrains": constrains, "subdir": "linux-64", "timestamp": at}
    files = files or {}
    paths = [
        {"_path": path, "path_type": "hardlink", "size_in_bytes": len(text)}
        for path, text in files.items()
    ]
    info = {"info/index.json": json.dumps(index), "info/files": "\n".join(files)}
    info["info/paths.json"] = json.dumps({"paths": paths, "paths_version": 1})
    (channel / "linux-64").mkdir(parents=True, exist_ok=True)
    with tarfile.open(channel / f"linux-64/{name}-{version}-{build}.tar.bz2", "w:bz2") as archive:
        for path, text in (info | files).items():
            entry = tarfile.TarInfo(path)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))


def render_recipes(is_wanted):
    """The real recipes for these variants, as JSON in which every digest is the word DIGEST."""
    project = Project(CHECKOUT)
    renderer = Renderer(project, Tools(Solver()), Memo())
    names = [path.parent.name.upper().replace("-", "_") for path in project.recipe_files()]
    digests = {f"DIGEST_{name}": "DIGEST" for name in names}
    variants = filter(is_wanted, (one for one in load_variants(project) if one.is_native))
    with ThreadPoolExecutor(2) as pool:
        rendered = pool.map(lambda v: renderer.render(v, digests), variants)
        return json.dumps([recipe for recipes in rendered for recipe in recipes])


def add_rendered(channel, rendered, digest="1", at=EARLIER):
    for recipe in json.loads(rendered.replace("DIGEST", digest)):
        build, needs = recipe["build"], recipe["requirements"]
        pins = needs.get("run", []), needs.get("run_constraints", [])
        name, version = recipe["package"]["name"], recipe["package"]["version"]
        add_package(channel, name, version, build["string"], build["number"], *pins, at)


def add_pytorch_channels(folder, files=None):
    """The channels `pytorch` and `nvidia`, with the pins of their builds for CUDA 11.8."""
    pytorch, nvidia = folder / "pytorch", folder / "nvidia"
    add_package(nvidia, "cuda-cudart", "11.8.89")
    add_package(pytorch, "pytorch-cuda", "11.8", "h7e8668a_6", 6, ["cuda-cudart >=11.8,<12.0"])
    for flavour, number in (("cpu", 0), ("cuda", 100)):
        add_package(pytorch, "pytorch-mutex", "1.0", flavour, number)
    python = "python >=3.11,<3.12.0a0"
    with_cuda = [python, "pytorch-cuda >=11.8,<11.9", "pytorch-mutex 1.0 cuda"]
    build = "py3.11_cuda11.8_cudnn9.1.0_0"
    add_package(pytorch, "pytorch", "2.5.1", build, 0, with_cuda, ["cpuonly <0"], LATER, files)
    add_package(pytorch, "pytorch", "2.5.1", "py3.11_cpu_0", 0, [python, "pytorch-mutex 1.0 cpu"])
    for channel in (pytorch, nvidia):
        update_indexes(channel)
