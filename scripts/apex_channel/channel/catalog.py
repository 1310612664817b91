"""What a channel records beside its indexes: its variants, their tests, its wheels and its yanks.

Channels outlive drivers, so a field may be added but never renamed or removed. The records stay
plain dictionaries, which keeps the fields of a later driver through a rewrite by this one.
"""

import json
from collections.abc import Iterable, Sequence
from datetime import datetime, timezone
from typing import Any, TypedDict

from apex_channel.channel import packages
from apex_channel.channel.packages import Hashes, Record, Records, is_package, name_parts, rank
from apex_channel.channel.variant import variant_of
from apex_channel.channel.wheels import REPLACED, Wheel, Wheels, is_wheel, later_builds
from apex_channel.util.errors import PublishError
from apex_channel.util.junit import OUTCOMES, Tally

CATALOG = "apex-channel.json"
FORMAT = 1
EMULATED = "build-all under qemu"  # Who ran a trial.
# A package is stranded while it needs one that is yanked.
YANKED, STRANDED, RESTORED = "yanked", "stranded", "restored"
Hidden = dict[str, str]  # By file: YANKED, STRANDED, or for a wheel REPLACED.
Timestamps = dict[str, int]  # In milliseconds, by file.


class Trial(TypedDict):
    """One run of a variant's tests."""

    by: str  # The command.
    python: str | None
    gpu: str | None
    date: str | None
    passed: bool
    tests: dict[str, int]
    gpu_tests: dict[str, int]


class Entry(TypedDict):
    """One build of a variant."""

    id: str
    packages: Hashes  # Dependencies first.
    trials: list[Trial]
    tested_with: Hashes  # Where the tests ran with another build of the same inputs.


class Yank(TypedDict):
    state: str
    date: str
    reason: str
    record: Record


def timestamp(seconds: float | None = None) -> str:
    moment = datetime.now() if seconds is None else datetime.fromtimestamp(seconds)
    return moment.astimezone(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


def make_trial(
    by: str, python: str | None, gpu: str | None, date: str | None, tally: Tally, passed: bool
) -> Trial:
    tests, gpu_tests = tally.as_json().values()
    return Trial(
        by=by, python=python, gpu=gpu, date=date, passed=passed, tests=tests, gpu_tests=gpu_tests
    )


def make_entry(variant: str, hashes: Hashes, trials: Iterable[Trial] = ()) -> Entry:
    return Entry(id=variant, packages=hashes, trials=list(trials), tested_with={})


def top(entry: Entry) -> str:
    """The variant's own package, which brings the others."""
    return next(reversed(entry["packages"]))


def is_entry(value: object) -> bool:
    match value:
        case {"id": str(), "packages": dict(hashes), "trials": list(trials), "tested_with": dict()}:
            is_sound = all(is_package(file) and isinstance(hashes[file], str) for file in hashes)
            return bool(hashes) and is_sound and all(map(_is_trial, trials))
    return False


def _is_trial(value: Any) -> bool:
    match value:
        case {"by": str(), "passed": bool(), "tests": dict(tests), "gpu_tests": dict(gpu_tests)}:
            texts = (value.get(key, 0) for key in ("python", "gpu", "date"))
            counts = (one.get(name) for one in (tests, gpu_tests) for name in OUTCOMES)
            has_texts = all(isinstance(text, str | None) for text in texts)
            return has_texts and all(isinstance(count, int) for count in counts)
    return False


def _is_yank(file: str, value: object) -> bool:
    match value:
        case {"state": str(), "date": str(), "reason": str(), "record": {"name": str()}}:
            return is_package(file)
    return False


def load_document(data: bytes, place: str) -> dict[str, Any]:
    """A JSON object of this format. It is empty if the data is damaged."""
    try:
        content = json.loads(data)
    except ValueError:
        return {}
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        return {}
    if content["format"] > FORMAT:
        raise PublishError(f"{place} is from a later driver. Update apex-channel.")
    return content


class Catalog:
    def __init__(self, content: dict[str, Any]) -> None:
        self._content = content
        self.entries: list[Entry] = content["variants"]  # The oldest first.
        self.yanks: dict[str, Yank] = content["yanks"]
        self.wheels: Wheels = content.get("wheels", {})
        # What the index says in place of a package's own time of building.
        self.timestamps: Timestamps = content.get("timestamps", {})

    @staticmethod
    def parse(data: bytes, channel: str) -> "Catalog":
        content = load_document(data, f"{channel}/{CATALOG}")
        match {"wheels": {}} | content:
            case {"variants": list(entries), "yanks": dict(yanks), "wheels": dict(wheels)}:
                is_sound = all(map(is_entry, entries)) and all(map(_is_yank, yanks, yanks.values()))
                times = content.get("timestamps", {})
                is_sound &= isinstance(times, dict) and all(type(t) is int for t in times.values())
                if is_sound and all(map(is_wheel, wheels, wheels.values())):
                    return Catalog(content)
        raise PublishError(
            f"{channel}/{CATALOG} is damaged. Restore it from a backup, or move it away and lose "
            "the channel's records of tests and yanks."
        )

    @staticmethod
    def infer(index: Records) -> "Catalog":
        """For a channel that keeps none: a variant for each package that no other requires.

        An add-on joins the variants that it fits.
        """
        index = {file: one for file, one in index.items() if is_package(file) and one.get("sha256")}
        entries: dict[tuple[str, ...], Entry] = {}
        for platform, records in packages.by_platform(index).items():
            graph = packages.Dependencies(records)
            roots = set(graph.roots()) - (add_ons := graph.add_ons()).keys()
            for root in sorted(roots, key=lambda file: (index[file].get("timestamp", 0), file)):
                found = variant_of((parts := name_parts(root))[2], platform)
                tops = [*packages.best_add_ons([root], add_ons), root]
                hashes = {f: index[f]["sha256"] for one in tops for f in graph.closure(one)}
                entry = make_entry(found.id if found else "-".join(parts), hashes)
                entries.setdefault(tuple(hashes), entry)
        return Catalog({"format": FORMAT, "variants": list(entries.values()), "yanks": {}})

    def encode(self) -> bytes:
        optional = {"wheels": self.wheels, "timestamps": self.timestamps}
        content = self._content | {key: value for key, value in optional.items() if value}
        return json.dumps(content, separators=(",", ":")).encode() + b"\n"

    def hidden(self) -> Hidden:
        """The packages that are kept out of the index, and the wheels that are marked as yanked."""
        states = {file: one["state"] for file, one in self.yanks.items()}
        for file, wheel in self.wheels.items():
            if wheel["yanked"] is not None:
                states[file] = REPLACED if wheel["yanked"] == REPLACED else YANKED
        return {file: state for file, state in states.items() if state != RESTORED}

    def live(self, index: Records) -> list[Entry]:
        """The entries whose packages are all in the index."""
        return [
            entry
            for entry in self.entries
            if all(index.get(f, {}).get("sha256") == sha for f, sha in entry["packages"].items())
        ]

    def add(self, entry: Entry) -> None:
        """Keeps the latest trial of each command, Python and GPU."""
        known = next((one for one in self.entries if one["packages"] == entry["packages"]), None)
        if known is None:
            self.entries.append(known := entry.copy())
        elif not known["trials"] or (entry["trials"] and not entry["tested_with"]):
            known["id"], known["tested_with"] = entry["id"], entry["tested_with"]
        trials = sorted([*known["trials"], *entry["trials"]], key=lambda one: one["date"] or "")
        latest = {(one["by"], one["python"] or "", one["gpu"] or ""): one for one in trials}
        known["trials"] = [latest[key] for key in sorted(latest)]

    def add_wheels(self, wheels: Sequence[tuple[str, Wheel]]) -> None:
        """One that is known keeps its yank, and gains the tests that other shards have run.

        Installers go by the build tag, so after a revert the later builds are marked as yanked.
        """
        for file, wheel in wheels:
            known = self.wheels.setdefault(file, wheel.copy())
            known["tests"] = known["tests"] + [t for t in wheel["tests"] if t not in known["tests"]]
            if known["yanked"] == REPLACED:
                known["yanked"] = None
            for later in later_builds(file, self.wheels) - dict(wheels).keys():
                self.wheels[later]["yanked"] = REPLACED

    def hide(self, states: Hidden, records: Records, reason: str) -> None:
        """Makes `hidden` return `states`."""
        for file in sorted(dict(self.hidden().items() ^ states.items())):
            if file in self.wheels:
                self.wheels[file]["yanked"] = reason if file in states else None
            else:
                state, record = states.get(file, RESTORED), records[file]
                self.yanks[file] = Yank(state=state, date=timestamp(), reason=reason, record=record)


def with_stranded(states: Hidden, records: Records) -> Hidden:
    """Works out afresh which packages must leave the index with those that are yanked."""
    yanked = {file: state for file, state in states.items() if state != STRANDED}
    views = [
        (one, packages.Dependencies(one).stranded({*yanked}))
        for one in packages.by_platform(records).values()
    ]
    usable = {file for view, lost in views for file in view.keys() - lost}  # On some platform.
    return yanked | dict.fromkeys(sorted({f for _, lost in views for f in lost} - usable), STRANDED)


def latest(entries: Iterable[Entry], index: Records) -> list[Entry]:
    """Of each variant's builds, the one that a solver prefers."""
    ranked = sorted(entries, key=lambda entry: rank(index[top(entry)]))
    best = {(one["id"], name_parts(top(one))[0]): one for one in ranked}
    # A later release may have put a package of another name on top of the former top.
    superseded = {
        key
        for entry in best.values()
        for file in entry["packages"]
        if (key := (entry["id"], name_parts(file)[0])) in best
        and rank(index[file]) > rank(index[top(best[key])])
    }
    return [entry for key, entry in best.items() if key not in superseded]
