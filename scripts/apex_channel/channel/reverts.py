"""Makes the build that was published last the one that solvers take.

Builds of other sources at one version differ only in their digests, and solvers then go by the
time of building. A revert brings back an earlier build, so the index must give it a later time.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping

from apex_channel.channel.packages import Records

DIGEST = re.compile(r"(?<![a-z0-9])h[0-9a-f]{8}(?![a-z0-9])")
Timestamps = dict[str, int]  # In milliseconds, by file.


def outranked(
    files: Collection[str], index: Records, at_source: Mapping[str, int]
) -> dict[str, list[str]]:
    """Those of `files` that solvers would pass over, each with the builds that they may take.

    Of two rivals that are both among `files`, the later at their source counts.
    """
    groups: dict[tuple[object, ...], list[str]] = defaultdict(list)
    for file, one in index.items():
        build = DIGEST.sub("h", one["build"])
        groups[one["name"], one["version"], build, one.get("build_number", 0)].append(file)
    found = {}
    for group in groups.values():
        if own := [file for file in group if file in files]:
            best = max(own, key=lambda file: (at_source.get(file) or _time(file, index), file))
            since = _time(best, index)
            if rivals := [file for file in group if file != best and _time(file, index) >= since]:
                found[best] = sorted(rivals)
    return found


def winning_timestamps(rivals: Mapping[str, list[str]], index: Records) -> Timestamps:
    """Only just later than the rivals', so that any build that is yet to be made is later still."""
    return {file: max(_time(one, index) for one in some) + 1 for file, some in rivals.items()}


def _time(file: str, index: Records) -> int:
    return index[file].get("timestamp") or 0
