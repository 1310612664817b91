"""Output folders with tiny packages, and the folders and buckets that they are published to."""

import asyncio
import hashlib
import io
import itertools
import json
import os
import random
import socket
import subprocess
import tarfile
import time
import zipfile
from contextlib import suppress
from pathlib import Path

import botocore.session
import httpx
import pytest
import rattler
import zstandard
from botocore.exceptions import ClientError

from apex_channel import cli
from apex_channel.channel import outputs
from apex_channel.channel.backends import retries
from apex_channel.channel.catalog import make_entry, make_trial
from apex_channel.channel.targets import parse_target
from apex_channel.net import credentials
from apex_channel.net.network import Network
from apex_channel.util.junit import Tally
from apex_channel.util.layout import Output
from loopback import HOST
from toy import CPU, GPU

KEY, SECRET = "publisher", "planted-5ecret/of+s3"
SUBDIRS = ("linux-64", "linux-aarch64", "noarch")
_buckets = itertools.count()


def sha(data):
    return hashlib.sha256(data).hexdigest()


def _tar(files, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def pack(file, depends=(), content=b"", **fields):
    """The bytes of a package that installs share/<name>.txt."""
    subdir, _, rest = file.partition("/")
    stem = rest.removesuffix(".conda").removesuffix(".tar.bz2")
    name, version, build = stem.rsplit("-", 2)
    index = {"name": name, "version": version, "build": build, "build_number": 0, **fields}
    index |= {"subdir": subdir, "depends": list(depends)}
    index |= {"noarch": "generic"} if subdir == "noarch" else {}
    payload = {f"share/{name}.txt": stem.encode() + b"\n" + content}
    paths = [
        {"_path": path, "path_type": "hardlink", "sha256": sha(data), "size_in_bytes": len(data)}
        for path, data in payload.items()
    ]
    documents = {"index": index, "about": {"summary": "A toy"}}
    documents["paths"] = {"paths": paths, "paths_version": 1}
    info = {f"info/{key}.json": json.dumps(value).encode() for key, value in documents.items()}
    info["info/files"] = "\n".join(payload).encode()
    if file.endswith(".tar.bz2"):
        return _tar(info | payload, "w:bz2")
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("metadata.json"), '{"conda_pkg_format_version": 2}')
        for part, files in (("pkg", payload), ("info", info)):
            member = zipfile.ZipInfo(f"{part}-{stem}.tar.zst")
            archive.writestr(member, zstandard.compress(_tar(files)))
    return buffer.getvalue()


class Built:
    """An output folder as build-all leaves it for the toy project, made without a builder."""

    def __init__(self, root, *variants, **options):
        self.root, self.output = root, Output(root)
        self.files = {}
        for variant in variants:
            self.add(variant, **options)

    def add(self, variant, version="1.0", seed=0, size=0, extension=".conda", gpu=None):
        """Another `seed` gives other bytes under the same names."""
        toolkit, _, minor = variant.partition("-pytorch")
        builds = {"kernel": toolkit, "glue": minor, "app": f"{toolkit}_{minor}"}
        hashes, depends = {}, []
        for name, tag in list(builds.items())[toolkit == "cpu" :]:
            digest = sha(f"{name} {tag} {version}".encode())[:8]
            subdir = "noarch" if name == "app" else "linux-64"
            file = f"{subdir}/{name}-{version}-{tag}_h{digest}{extension}"
            content = random.Random(seed).randbytes(size + 8)
            data = pack(file, depends if name == "app" else (), content)
            self.files[file] = path = self.output.packages / digest / file
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
            path.chmod(0o600)
            hashes[file] = sha(data)
            depends.append(f"{name} =={version} *_h{digest}")
        tally = Tally()
        tally.all["passed"], tally.gpu["passed" if gpu else "skipped"] = 12, 3
        trial = make_trial("build-all", "3.13", gpu, "2026-01-02T03:04:05Z", tally, True)
        outputs.write_record(self.output, make_entry(variant, hashes, [trial]))

    def file(self, start):
        (found,) = (file for file in self.files if file.partition("/")[2].startswith(start))
        return found

    @property
    def hashes(self):
        return {file: sha(path.read_bytes()) for file, path in self.files.items()}


class Place:
    """A channel, looked at without the driver's help."""

    def indexed(self, form=""):
        records = {}
        for subdir in SUBDIRS:
            if data := self.get(f"{subdir}/repodata.json{form}"):
                index = json.loads(zstandard.decompress(data) if form else data)
                for name, record in (index["packages"] | index["packages.conda"]).items():
                    records[f"{subdir}/{name}"] = record
        return records

    @property
    def hashes(self):
        return {file: record["sha256"] for file, record in self.indexed().items()}

    @property
    def catalog(self):
        return json.loads(self.get("apex-channel.json"))

    def snapshot(self):
        return {name: self.get(name) for name in self.names()}

    def assert_sound(self):
        """Whichever form of each index a client takes, what it lists is whole, and solves."""
        forms = [self.indexed(), self.indexed(".zst")]
        for file, record in [*forms[0].items(), *forms[1].items()]:
            assert sha(self.get(file)) == record["sha256"]
            for spec, records in itertools.product(record["depends"], forms):
                name, version, build = spec.replace("==", "").replace("*", "").split()
                assert any(
                    (one["name"], one["version"]) == (name, version)
                    and one["build"].endswith(build)
                    for one in records.values()
                ), f"{file} lacks {spec}"

    def install(self, spec, folder):
        """Returns what the packages' files say that they came from."""
        target = parse_target(self.target)
        network = Network(target.access())
        client = rattler.Client.from_config(network.client_config())
        gateway = rattler.Gateway(folder / "cache", client=client)

        async def install():
            records = await rattler.solve([target.url], [rattler.MatchSpec(spec)], gateway)
            options = {"client": client, "show_progress": False}
            await rattler.install(records, folder / "env", folder / "pkgs", **options)

        asyncio.run(install())
        return {path.read_bytes().split()[0].decode() for path in folder.glob("env/share/*.txt")}


class InFolder(Place):
    def __init__(self, root):
        self.root, self.target = root, str(root)

    def sibling(self, name):
        return InFolder(self.root.parent / name)

    def get(self, name):
        return (self.root / name).read_bytes() if (self.root / name).exists() else None

    def put(self, name, data):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_bytes(data)

    def delete(self, name):
        (self.root / name).unlink()

    def names(self):
        return {str(path.relative_to(self.root)) for path in self.root.rglob("*") if path.is_file()}


class InBucket(Place):
    def __init__(self, client, bucket, path):
        self.client, self.bucket, self.path = client, bucket, path
        self.target = f"s3://{bucket}/{path}"

    def sibling(self, name):
        return InBucket(self.client, self.bucket, name)

    def get(self, name):
        with suppress(ClientError):
            return self.client.get_object(**self._key(name))["Body"].read()

    def put(self, name, data):
        self.client.put_object(**self._key(name), Body=data)

    def delete(self, name):
        self.client.delete_object(**self._key(name))

    def names(self):
        found = self.client.list_objects_v2(Bucket=self.bucket, Prefix=f"{self.path}/")
        return {one["Key"].removeprefix(f"{self.path}/") for one in found.get("Contents", ())}

    def make_public(self):
        """Returns its URL."""
        rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject"}
        rule["Resource"] = f"arn:aws:s3:::{self.bucket}/*"
        policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
        self.client.put_bucket_policy(Bucket=self.bucket, Policy=policy)
        return f"{self.client.meta.endpoint_url}/{self.bucket}/{self.path}"

    def _key(self, name):
        return {"Bucket": self.bucket, "Key": f"{self.path}/{name}"}


def start_minio(folder):
    """Returns the process, and a client of it."""
    with socket.socket() as free:
        free.bind((HOST, 0))
        address = f"{HOST}:{free.getsockname()[1]}"
    env = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(folder)}
    env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "PATH": os.environ["PATH"]}
    command = ["minio", "server", "--quiet", "--address", address, folder / "data"]
    process = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(httpx.TransportError):
            if httpx.get(f"http://{address}/minio/health/cluster", trust_env=False).is_success:
                break
        time.sleep(0.1)
    assert process.poll() is None
    return process, botocore.session.Session().create_client(
        "s3",
        region_name="us-east-1",
        endpoint_url=f"http://{address}",
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
    )


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    process, client = start_minio(tmp_path_factory.mktemp("minio"))
    yield client
    process.kill()
    process.wait()


@pytest.fixture
def stranger(monkeypatch, tmp_path):
    """Hides the credentials of whoever runs the tests. Returns an empty home folder."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "S3_", "ANACONDA_", "QUETZ_", "PREFIX_", "ARTIFACTORY_")):
            monkeypatch.delenv(name)
    (home := tmp_path / "stranger").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("RATTLER_AUTH_FILE", raising=False)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("no_proxy", HOST)
    monkeypatch.setattr(credentials, "_withheld", {})
    monkeypatch.setattr(credentials, "_secrets", set())
    return home


def s3_variables(client):
    """They override those of whoever runs the tests."""
    first = ("S3_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "S3_ACCESS_KEY_ID", "S3_SECRET_ACCESS_KEY")
    keys = dict.fromkeys(first, "") | {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
    }
    return keys | {
        "AWS_ENDPOINT_URL": client.meta.endpoint_url,
        "AWS_EC2_METADATA_DISABLED": "true",
    }


@pytest.fixture
def bucket(minio, stranger, monkeypatch):
    for name, value in s3_variables(minio).items():
        monkeypatch.setenv(name, value)
    minio.create_bucket(Bucket=(name := f"bucket-{next(_buckets)}"))
    return InBucket(minio, name, "apex-channel")


@pytest.fixture
def in_folder(tmp_path):
    return InFolder(tmp_path / "channels" / "apex-channel")


@pytest.fixture(params=["in_folder", "bucket"])
def place(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def built(tmp_path):
    return Built(tmp_path / "output", CPU, GPU)


@pytest.fixture
def waits(monkeypatch):
    """The seconds that retries would have slept."""
    slept = []
    monkeypatch.setattr(retries, "time", type("Clock", (), {"sleep": slept.append}))
    return slept


@pytest.fixture
def driver(capsys):
    """Runs a command in this process, checks its status, and returns all that it printed."""

    def run(*arguments, status=0):
        try:
            code = cli.run([str(getattr(one, "target", one)) for one in arguments])
        except SystemExit as stop:
            code = stop.code
        printed = "".join(capsys.readouterr())
        assert code == status, printed
        return printed

    return run


@pytest.fixture
def upload(driver):
    def run(channel, *arguments, status=0):
        """Takes output folders among its arguments."""
        words = (["--output", one.root] if isinstance(one, Built) else [one] for one in arguments)
        return driver("upload", "--to", channel, *itertools.chain(*words), status=status)

    return run


def stem(file):
    return Path(file).name.removesuffix(".conda").removesuffix(".tar.bz2")
