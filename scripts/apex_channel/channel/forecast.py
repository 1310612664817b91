"""Works out what users would get from a channel after a change, before it is made.

A solver takes the highest version before it looks at the toolkit, so one CPU build of a new release
outranks every CUDA build of the release before. Builds of other sources at one version differ only
in their digests, and it then goes by the time of building, so a revert needs a later time.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass
from functools import cache

from rattler import MatchSpec, PackageRecord

from apex_channel.channel import packages
from apex_channel.channel.catalog import Entry, Timestamps
from apex_channel.channel.packages import Dependencies, Hashes, Records, name_parts, rank, spec_name
from apex_channel.channel.variant import variant_of
from apex_channel.util.errors import PublishError
from apex_channel.util.platforms import X86

# As in cuda129_h1a2b3c4d_229. The last digit is the minor version, unless it is alone, as in rocm7.
GPU_TOOLKIT = re.compile(r"(cuda|rocm)([0-9]+?)[0-9]?(?=[_-]|$)")
DIGEST = re.compile(r"(?<![a-z0-9])h[0-9a-f]{8}(?![a-z0-9])")
CUDA, DRIVER, PYTORCH = "cuda", "__cuda", "pytorch"


@dataclass(frozen=True, order=True)
class User:
    package: str  # The name that they ask for.
    family: str
    driver: int  # The newest major version of CUDA that their machine runs, or PyTorch's of HIP.
    pytorch: tuple[str, ...] = ()  # The minor and the flavour that they keep, if any.

    def __str__(self) -> str:
        machine = f"a CUDA {self.driver} driver" if self.family == CUDA else f"ROCm {self.driver}"
        beside = " beside PyTorch {} for {}".format(*self.pytorch) if self.pytorch else ""
        return f"{self.package} on {machine}{beside}"

    def runs(self, file: str) -> bool:
        """Whether that build has code for their GPU. One for ROCm serves older runtimes too."""
        toolkit = GPU_TOOLKIT.match(name_parts(file)[2])
        if not toolkit or toolkit[1] != self.family:
            return False
        major = int(toolkit[2])
        return major <= self.driver if self.family == CUDA else major >= self.driver

    def meets(self, spec: str) -> bool:
        """Whatever else a package needs from outside the channel is taken to be there."""
        name = spec_name(spec)
        if name == DRIVER:
            return self.family == CUDA and _matches(spec, DRIVER, f"{self.driver}.99", "0")
        if name == PYTORCH and self.pytorch:
            return _matches(spec, PYTORCH, f"{self.pytorch[0]}.0", f"{self.pytorch[1]}_0")
        return True


@dataclass(frozen=True)
class Move:
    user: User
    before: str
    after: str | None
    is_loss: bool
    platform: str

    def __str__(self) -> str:
        before, after = (f and "-".join(name_parts(f)) for f in (self.before, self.after))
        text = f"{self.user} gets {after or 'nothing'} in place of {before}"
        text = text if self.platform == X86 else f"on {self.platform}, {text}"
        if self.is_loss:
            return f"{text}, and loses the GPU"
        if self.after and not self.user.runs(self.after):
            return f"{text}, and must name its toolkit to use the GPU"
        return text


def moves(before: Records, after: Records) -> list[Move]:
    """The users who have a build for their GPU in one index, and get another from the next."""
    found, later = [], packages.by_platform(after)
    for platform, records in packages.by_platform(before).items():
        old, new = _Solver(records), _Solver(later.get(platform, {}))
        for user in sorted(set(old.users())):
            (was, had_gpu), (now, has_gpu) = old.solve(user), new.solve(user)
            if was and had_gpu and (was != now or not has_gpu):
                found.append(Move(user, was, now, not has_gpu, platform))
    return found


def require_no_loss(found: list[Move], channel: str, remedy: str) -> None:
    if losses := "".join(f"  {move}\n" for move in found if move.is_loss):
        head = f"that would take the GPU from users of {channel}, so nothing was changed:"
        raise PublishError(f"{head}\n{losses}{remedy}, or accept the loss with --force.")


def in_order(entries: Sequence[Entry]) -> Hashes:
    """Dependencies first, and the variants that the most GPUs can run before the others.

    A server offers each file as it arrives, and an upload may break off at any of them.
    """
    places: dict[str, tuple[float, int]] = {}
    for entry in entries:
        toolkit = GPU_TOOLKIT.match(entry["id"])
        for depth, file in enumerate(reversed(entry["packages"])):
            place = int(toolkit[2]) if toolkit else math.inf, -depth
            turn, height = places.get(file, place)
            places[file] = min(turn, place[0]), min(height, place[1])
    hashes = {file: sha for one in entries for file, sha in one["packages"].items()}
    return {file: hashes[file] for file in sorted(hashes, key=places.__getitem__)}


def outranked(files: Set[str], index: Records, at_source: Timestamps) -> dict[str, Timestamps]:
    """Those of `files` that solvers would pass over, each with the builds that they may take.

    Of two rivals that are both among `files`, the later at their source counts.
    """
    groups: dict[tuple[object, ...], Timestamps] = defaultdict(dict)
    for platform, records in packages.by_platform(index).items():
        for file, one in sorted(records.items()):
            build = DIGEST.sub("h", one["build"]), one.get("build_number", 0)
            groups[platform, one["name"], one["version"], build][file] = one.get("timestamp") or 0
    found = {}
    for times in groups.values():
        if own := times.keys() & files:
            best = max(own, key=lambda file: (at_source.get(file) or times[file], file))
            if rivals := {f: t for f, t in times.items() if f != best and t >= times[best]}:
                found[best] = rivals
    return found


class _Solver(Dependencies):
    def __init__(self, records: Records) -> None:
        super().__init__(
            {f: records[f] for f in sorted(filter(packages.is_package, records), reverse=True)}
        )

    def users(self) -> Iterator[User]:
        """Those whom some GPU build is for. Nobody asks for another package's compiled library."""
        required = {spec_name(spec) for file in self._records for spec in self.specs(file)}
        for file in self._records:
            name, _, build = name_parts(file)
            is_library = name in required and not file.startswith(f"{packages.NOARCH}/")
            if is_library or not (toolkit := GPU_TOOLKIT.match(build)):
                continue
            family, driver = toolkit[1], int(toolkit[2])
            yield User(name, family, driver)
            if (variant := variant_of(build)) and PYTORCH in map(spec_name, self.specs(file)):
                yield User(name, family, driver, (variant.pytorch, variant.toolkit))

    def solve(self, user: User) -> tuple[str | None, bool]:
        """The build that they get, and whether its release serves their GPU.

        The recipes rank a release's CUDA builds, and whoever needs another one names it.
        """
        fitting = filter(self._installer(user), self.match(user.package))
        if (best := next(fitting, None)) is None or user.runs(best):
            return best, best is not None
        version, number, _ = rank(self._records[best])
        own = next(filter(user.runs, fitting), None)
        if own is None or rank(self._records[own])[0] != version:
            return best, False
        if rank(self._records[own])[1] == number:  # The recipes do not rank these two.
            return own, True
        return best, bool(GPU_TOOLKIT.match(name_parts(best)[2]))

    def _installer(self, user: User) -> Callable[[str], bool]:
        known: dict[str, bool] = {}

        def installs(file: str) -> bool:
            if file not in known:
                known[file] = True  # Ends a cycle of requirements.
                needs = (any(map(installs, choices)) for choices in self.of(file))
                known[file] = all(map(user.meets, self.specs(file))) and all(needs)
            return known[file]

        return installs


@cache
def _matches(spec: str, name: str, version: str, build: str) -> bool:
    return MatchSpec(spec).matches(PackageRecord(name, version, build, 0, packages.NOARCH))
