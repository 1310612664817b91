"""What the project's own recipes build. They are rendered, and nothing is solved or compiled."""

import re

import pytest

import apex_channel
from apex_channel.channel.variant import variant_of
from apex_channel.net.solver import Solver
from apex_channel.net.tools import Tools
from apex_channel.plan.planner import VariantPlan
from apex_channel.plan.recipes import builds_of
from apex_channel.plan.renders import Renderer
from apex_channel.plan.shards import shared_jobs
from apex_channel.plan.variant_files import load_variants
from apex_channel.util.memo import Memo
from building import real_project
from toy import CPU, GPU

ROCM = "rocm63-pytorch2.8"


@pytest.fixture
def project(tmp_path):
    return real_project(tmp_path / "project")


def plans(project, *ids):
    memo = Memo(project.root.parent / "renders")
    renderer = Renderer(project.project, Tools(Solver()), memo)
    variants = [variant for variant in load_variants(project.project) if variant.id in ids]
    assert len(variants) == len(ids)
    return [VariantPlan(variant, builds_of(variant, renderer), None) for variant in variants]


def builds(project, *ids):
    return {build.id: build for plan in plans(project, *ids) for build in plan.builds}


@pytest.mark.parametrize(
    ("known", "name"), [(CPU, "apex-pytorch"), (GPU, "apex-pytorch"), (ROCM, "apex-rocm-pytorch")]
)
def test_a_new_pytorch_costs_one_package_that_has_no_files(project, known, name):
    toolkit = known.partition("-")[0]
    before = builds(project, known)
    project.edit(f"variants/{toolkit}.yaml", "pytorch: [", 'pytorch: ["2.40", ')
    after = builds(project, f"{toolkit}-pytorch2.40")
    (new,) = (after[one] for one in after.keys() - before.keys())
    assert new.name == name and new is list(after.values())[-1]
    assert variant_of(new.string).id == f"{toolkit}-pytorch2.40"
    assert not new.requirements["build"] and not new.requirements["host"]
    assert "build.sh" not in new.inputs and "apex.tests" in new.tests[0].script


def test_every_package_with_sources_promises_to_need_no_pytorch_and_no_cxx_runtime(project):
    found = builds(project, CPU, GPU, ROCM).values()
    own = {build.name for build in found}
    for build in (build for build in found if "build.sh" in build.inputs):
        assert set(build.promises["requires"]) <= {"python", "__glibc", *own}, build.id
        if build.subdir != "noarch":
            imports = build.promises["imports"]
            assert all(re.fullmatch(r"_?Py\*|(__)?hip\w+", name) for name in imports), build.id
            assert "provided_by_host" not in build.promises


def test_the_version_is_written_in_one_place_and_the_rest_of_that_file_compiles_nothing(project):
    file, version = "python/apex/__init__.py", apex_channel.__version__
    before = builds(project, GPU, ROCM)
    assert {build.version for build in before.values()} == {version}
    project.edit(file, "import sys", "import sys  # changed")
    renamed = [one for name, one in builds(project, GPU, ROCM).items() if name not in before]
    assert {build.subdir for build in renamed} == {"noarch"}
    project.edit(file, f'__version__ = "{version}"', '__version__ = "7.1.0"')
    assert {build.version for build in builds(project, GPU, ROCM).values()} == {"7.1.0"}


def test_each_toolkit_compiles_in_a_job_of_its_own(project):
    ids = [CPU, GPU, "cuda129-pytorch2.9", "cuda126-pytorch2.5", "cuda126-pytorch2.6", ROCM]
    jobs = shared_jobs(plans(project, *ids))
    assert all(len({build.name for build in job.builds}) == 1 for job in jobs)
    assert [job.builds[0].name for job in jobs].count("libapex") == 3
    assert len({job.artifact for job in jobs}) == len(jobs)
