"""Times the upload of one package to channels of two sizes, in a folder and in MinIO."""

import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from apex_channel.channel import outputs
from apex_channel.channel.backends import open_channel
from apex_channel.channel.targets import parse_target
from apex_channel.channel.upload import upload
from publishing import Built, InBucket, InFolder, s3_variables, start_minio
from toy import CPU

SIZES = (200, 2000)
ROUNDS = 9
OLD_BYTES, NEW_BYTES = 100_000, 10_000_000


def send(built, place):
    """Returns the seconds in all, and those spent on the catalog, the indexes and the page."""
    channel, marks = open_channel(parse_target(place.target)), []
    started = time.perf_counter()
    channel.hidden()
    yanks = time.perf_counter() - started  # `upload` reads the catalog for them, too.
    started = time.perf_counter()
    offers = [outputs.offer(built.output, one) for one in outputs.tested_entries(built.output)]
    upload(offers, channel, lambda _: marks.append(time.perf_counter()))
    ended = time.perf_counter()
    return ended - started, ended - marks[-1] + yanks


def fill(folder, places, size):
    variants = [f"cpu-pytorch2.{minor}" for minor in range(10)]  # Of two packages each.
    for release in range(size // 20):
        root = folder / f"old-{size}-{release}"
        send(Built(root, *variants, version=f"0.{release}", size=OLD_BYTES), places[0])
    assert len(places[0].hashes) == size == 2 * len(places[0].catalog["variants"])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: places[1].put(name, places[0].get(name)), places[0].names()))


def main(folder, client):
    os.environ.update(s3_variables(client))
    client.create_bucket(Bucket="benchmark")
    places = {n: (InFolder(folder / str(n)), InBucket(client, "benchmark", str(n))) for n in SIZES}
    for size in SIZES:
        fill(folder, places[size], size)
    times = {}
    for number in range(ROUNDS):
        built = Built(folder / f"new-{number}", CPU, version=f"1.{number}", size=NEW_BYTES)
        (entry,) = outputs.tested_entries(built.output)
        del entry["packages"][built.file("app")]
        outputs.write_record(built.output, entry)
        for size in SIZES:
            for kind, place in zip(("folder", "S3"), places[size], strict=True):
                times.setdefault((kind, size), []).append(send(built, place))
    print("| Channel | Packages | The package, ms | Catalog, indexes and page, ms |")
    for (kind, size), pairs in sorted(times.items()):
        own = statistics.median(total - index for total, index in pairs)
        index = statistics.median(index for _, index in pairs)
        print(f"| {kind} | {size} | {own * 1000:.0f} | {index * 1000:.0f} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        server, client = start_minio(Path(scratch))
        try:
            main(Path(scratch), client)
        finally:
            server.kill()
            server.wait()
    os._exit(0)  # py-rattler's threads can crash an interpreter that is shutting down.
