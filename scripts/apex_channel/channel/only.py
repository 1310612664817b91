"""Which variants and wheels `--only` names. Every command reads its globs in this way."""

import fnmatch
from collections.abc import Iterable, Sequence

from apex_channel.util.errors import InputError, did_you_mean
from apex_channel.util.platforms import MACHINES, SUFFIXES, platform_in


def matching(
    ids: Iterable[str], patterns: Sequence[str], own: str | None = None, words: Sequence[str] = ()
) -> set[str]:
    """The ids that a glob matches, or whose toolkit it does. No glob at all stands for "*".

    One that spells out no platform means `own`, or every platform. `words` are the caller's.
    """
    names = {one: _names(one) for one in ids}

    def matches(glob: str) -> list[str]:
        near = (one for one in names if not own or platform_in(one) == platform_in(glob, own))
        return [one for one in near if fnmatch.filter(names[one], glob)]

    for glob in patterns:
        if glob not in words and not matches(glob):
            wider = next(filter(matches, (f"{glob}*", f"*{glob}*")), None)
            choices = [*names, *(one.partition("-")[0] for one in names), *words]
            hint = f' Did you mean "{wider}"?' if wider else did_you_mean(glob, choices)
            cause = f'--only "{glob}" matches no variant.'
            raise InputError(f"{cause}{hint} There are: {', '.join(names)}")
    return {one for glob in patterns or ["*"] if glob not in words for one in matches(glob)}


def _names(identifier: str) -> list[str]:
    platform = platform_in(identifier)
    short = identifier.removesuffix(SUFFIXES[platform]), identifier.partition("-")[0]
    return [*short, *(f"{name}-{MACHINES[platform]}" for name in short)]
