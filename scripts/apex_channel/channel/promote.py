"""Chooses the variants of one channel that may go on to another."""

from collections.abc import Sequence

from apex_channel.channel.catalog import latest, top
from apex_channel.channel.channels import Channel, Note
from apex_channel.channel.packages import name_parts
from apex_channel.channel.send_wheels import WheelOffer
from apex_channel.channel.upload import Offer, matching
from apex_channel.channel.wheels import current_wheels, id_of, release_of
from apex_channel.util.errors import InputError, PublishError


def promotable(
    source: Channel, patterns: Sequence[str], version: str | None, note: Note
) -> tuple[list[Offer], list[WheelOffer]]:
    """The latest build of each variant, unless its tests have failed since, and of each wheel."""
    index, catalog = source.index(), source.catalog()
    live = catalog.live(index)
    wheels = {file: one for file, one in catalog.wheels.items() if one["yanked"] is None}
    if not live and not wheels:
        raise InputError(f"{source.name} holds no tested variant. Check --from.")
    for file in sorted(index.keys() - {file for entry in live for file in entry["packages"]}):
        note(f"leave out {file}: it belongs to no tested variant in the index")
    versions = [name_parts(top(entry))[1] for entry in live]
    known = sorted({*versions, *map(release_of, wheels)})
    if version and version not in known:
        raise InputError(f"{source.name} has no version {version}. There are: {', '.join(known)}")
    live = [entry for entry, one in zip(live, versions, strict=True) if version in (None, one)]
    wheels = current_wheels(
        {f: one for f, one in wheels.items() if version in (None, release_of(f))}
    )
    ids = matching([*(entry["id"] for entry in live), *map(id_of, wheels)], patterns)
    chosen = [entry for entry in latest(live, index) if entry["id"] in ids]
    for entry in chosen:
        for trial in entry["trials"]:
            if not trial["passed"]:
                raise PublishError(
                    f"{entry['id']} failed {trial['by']} with Python {trial['python']} on "
                    f"{trial['gpu'] or 'no GPU'}, so nothing was promoted. Yank it, leave it out "
                    "with --only, or record a pass of the same test."
                )
        if not entry["trials"]:
            note(f"{entry['id']}: {source.name} has no record of its tests")
    times = catalog.timestamps
    return [Offer(entry, source.name, source.fetch, timestamps=times) for entry in chosen], [
        WheelOffer(file, wheel, source.name, source.fetch)
        for file, wheel in wheels.items()
        if id_of(file) in ids
    ]
