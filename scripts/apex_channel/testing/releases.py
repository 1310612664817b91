"""What a channel offers: its variants, and the tests that its packages carry."""

import asyncio
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rattler import RepoDataRecord
from rattler.package_streaming import PackageArchive
from ruamel.yaml import YAML, YAMLError

from apex_channel.channel.catalog import Catalog, latest, top
from apex_channel.channel.packages import NOARCH, Dependencies, best_add_ons, by_platform
from apex_channel.channel.targets import Target
from apex_channel.channel.variant import Variant, variant_of
from apex_channel.net.solver import Solver
from apex_channel.plan.recipes import RecipeTest
from apex_channel.util.errors import SuiteError, UnavailableError
from apex_channel.util.files import scratch_folder, sha256
from apex_channel.util.memo import Memo
from apex_channel.util.platforms import MACHINES, NATIVE

RATTLER_TESTS = "info/tests/tests.yaml"
CONDA_TEST = "info/test/run_test.sh"
CONDA_REQUIREMENTS = "info/test/test_time_dependencies.json"


@dataclass(frozen=True)
class Release:
    """A variant, with the build of each of its packages that a solver would prefer."""

    variant: Variant
    packages: list[RepoDataRecord]
    add_ons: list[RepoDataRecord]  # They serve several variants, and are tested with each.

    @property
    def specs(self) -> list[str]:
        records = [*self.packages, *self.add_ons]
        return [f"{one.name.normalized} =={one.version} {one.build}" for one in records]


class Releases:
    """Threads may share it."""

    def __init__(self, target: Target, solver: Solver) -> None:
        self.target = target
        self._solver = solver
        self._records: list[RepoDataRecord] = []
        with suppress(UnavailableError):  # A public bucket refuses an index that it lacks.
            self._records += solver.channel_records(target.url, *MACHINES.keys() - {NATIVE})
        self._records += solver.channel_records(target.url, NATIVE, NOARCH)
        self._names = {record.name.normalized for record in self._records}
        self._tests = Memo()

    def all(self) -> list[Release]:
        """Those of this machine's platform."""
        by_file = {f"{one.subdir}/{Path(one.file_name).name}": one for one in self._records}
        # A package with no hash must not be passed over. It fails when it is fetched.
        index = {f: {"sha256": "none"} | json.loads(one.to_json()) for f, one in by_file.items()}
        own = by_platform(index).get(NATIVE, {})
        newest: dict[str, tuple[Variant, list[str]]] = {}
        for file in map(top, latest(Catalog.infer(index).entries, index)):
            if file in own and (variant := variant_of(own[file]["build"], NATIVE)):
                newest.setdefault(variant.id, (variant, []))[1].append(file)
        if not newest:
            raise UnavailableError(
                f"{self.target.name} lists no variant for {NATIVE}: no build string there starts "
                "like cuda129_pytorch210. Check --channel, or publish to it first."
            )
        add_ons, releases = Dependencies(own).add_ons(), []
        for variant, files in newest.values():
            fitting = [by_file[file] for file in best_add_ons(files, add_ons)]
            releases.append(Release(variant, [by_file[file] for file in files], fitting))
        return sorted(releases, key=lambda r: (r.variant.toolkit, r.variant.rank))

    def own(self, records: list[RepoDataRecord]) -> list[RepoDataRecord]:
        """Those from this channel, which hides upstream's packages of the same names."""
        own = [record for record in records if record.name.normalized in self._names]
        return sorted(own, key=lambda record: record.file_name)

    def tests(self, record: RepoDataRecord, scratch: Path) -> list[RecipeTest]:
        return self._tests.recall(record.url, lambda: self._read_tests(record, scratch))

    def _read_tests(self, record: RepoDataRecord, scratch: Path) -> list[RecipeTest]:
        """Always fetches the package: a cached copy would hide a lost or damaged file."""
        remedy = "Yank it, and publish a new build."
        with scratch_folder(scratch) as folder:
            file = folder / Path(record.file_name).name
            try:
                self._solver.download(record, file)
            except UnavailableError as error:
                raise SuiteError(str(error)) from error
            if record.sha256 is None or sha256(file) != record.sha256.hex():
                raise SuiteError(f"{file.name} does not have the SHA-256 in the index. {remedy}")
            try:
                return _parse_tests(asyncio.run(_read_test_files(file)))
            except (OSError, ValueError, TypeError, KeyError, AttributeError, YAMLError) as error:
                raise SuiteError(f"cannot read the tests in {file.name}. {remedy}") from error


async def _read_test_files(package: Path) -> dict[str, bytes | None]:
    archive = await PackageArchive.from_path(package)
    return await archive.read_files([RATTLER_TESTS, CONDA_TEST, CONDA_REQUIREMENTS])


def _parse_tests(files: dict[str, bytes | None]) -> list[RecipeTest]:
    """In the form that rattler-build packs them in, or that of conda-build and boa."""
    if script := files[CONDA_TEST]:
        return [RecipeTest(script.decode(), json.loads(files[CONDA_REQUIREMENTS] or "[]"))]
    tests = []
    for test in YAML(typ="safe").load(files[RATTLER_TESTS] or "") or []:
        if "script" in test:
            content = test["script"]
            content = content["content"] if isinstance(content, dict) else content
            text = content if isinstance(content, str) else "\n".join(content)
            tests.append(RecipeTest(text, test.get("requirements", {}).get("run", [])))
    return tests
