"""Spells commands for the tool that manages an environment."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from apex._installation import channel
from apex._installation.environment import Environment, Record, read_json
from apex._installation.machine import processor

UPSTREAM = "conda-forge"
# The shell refuses to run a command in which one of these is unset or empty.
SOME_CHANNEL = '"${APEX_CHANNEL:?}"'
SOME_INDEX = '"${TORCH_INDEX:?}"'
UNKNOWNS = {
    SOME_CHANNEL: "the URL of your apex channel",
    SOME_INDEX: "the URL of PyTorch's index of wheels for your GPU toolkit",
}


def line(*words: str | Path) -> str:
    return shlex.join(map(str, words))


def chain(*commands: str | None) -> str:
    return " && ".join(filter(None, commands))


def export(variable: str, entries: list[str]) -> str:
    value = ":".join(entries)
    return f"export {variable}={shlex.quote(value)}" if value else f"unset {variable}"


def preconditions(command: str) -> list[str]:
    return [f"First set {v[3:-4]} to {what}." for v, what in UNKNOWNS.items() if v in command]


def _conda_name(toolkit: str) -> str:
    return "apex-rocm" if toolkit.startswith("rocm") else "apex"


def _conda_file(toolkit: str) -> str:
    if processor() == "aarch64":  # apex is noarch, so only its library shows that it is for Arm.
        return f"linux-aarch64/libapex-{'cpu-' if toolkit == 'cpu' else f'[0-9]*-{toolkit}_h'}*"
    return f"noarch/{_conda_name(toolkit)}-[0-9]*-{toolkit}_h*"


def _wheel_file(version: str, toolkit: str) -> str:
    return f"wheels/{toolkit}/apex-{version}+{toolkit}-*_{processor()}.whl"


def _exact(record: Record) -> str:
    return "{name}={version}={build}".format(**record)


class Shell:
    def __init__(self, env: Environment, given: str | None, nearby: Sequence[str] = ()) -> None:
        self.env = env
        known = (channel.origin(env), channel.mapping(), *nearby)
        urls = (channel.as_url(location) for location in known if location)
        self._channels = [channel.as_url(given)] if given else [*filter(channel.may_be_one, urls)]

    def _channel(self, holding: str) -> str | None:
        """Return the best URL, passing over folders in which no file matches the pattern."""
        return next((url for url in self._channels if channel.may_hold(url, holding)), None)

    def offers(self, toolkit: str, wheel: str | None = None) -> bool:
        """Whether there may be a conda package for the toolkit, or a wheel of this version."""
        pattern = _wheel_file(wheel, toolkit) if wheel else _conda_file(toolkit)
        return not self._channels or bool(self._channel(pattern))

    def _conda_channel(self, url: str | None) -> str:
        if not url:
            return SOME_CHANNEL
        public, mapped = channel.without_secrets(url), channel.mapping() or ""
        # The mapped name carries the credentials without showing them. pixi knows no mapping.
        has_secret = mapped != public == channel.without_secrets(mapped)
        return channel.NAME if has_secret and self.env.manager != "pixi" else shlex.quote(public)

    def _below_channel(self, path: str, holding: str) -> str:
        url = self._channel(holding)
        if not url:
            return f"{SOME_CHANNEL}/{shlex.quote(path)}"
        return shlex.quote(f"{channel.without_secrets(url)}/{path}")

    @property
    def _has_pip(self) -> bool:
        return bool(self.env.facts.get("origins", {}).get("pip"))

    @property
    def _uses_uv(self) -> bool:
        return not self._has_pip and (self.env.manager == "uv" or bool(shutil.which("uv")))

    def pip(self, verb: str, *words: str) -> str:
        """Names the Python, so that it does not matter which environment is active."""
        python = self.env.python or "python"
        if self._uses_uv:
            return line("uv", "pip", verb, "--python", python, *(w for w in words if w != "-y"))
        if not self._has_pip and shutil.which("pip"):
            return line("pip", "--python", python, verb, *words)
        command = line(python, "-m", "pip", verb, *words)
        return command if self._has_pip else chain(line(python, "-m", "ensurepip"), command)

    def wheel(self, version: str, toolkit: str) -> str:
        """PyPI allows no "+" in a version, so no setting of pip's can lead to its apex."""
        # uv asks only the first index that knows a name, and its --index-url comes last.
        option = "--index" if self._uses_uv else "--index-url"
        install = self.pip("install", "--force-reinstall", "--no-deps", option)
        index = self._below_channel(f"wheels/{toolkit}", _wheel_file(version, toolkit))
        return f"{install} {index} {shlex.quote(f'apex=={version}+{toolkit}')}"

    def sdist(self, version: str) -> str:
        install = self.pip("install", "--force-reinstall", "--no-deps", "--no-cache-dir")
        path = f"wheels/apex-{version}.tar.gz"
        return f"{install} {self._below_channel(path, path)}"

    def conda_apex(
        self, toolkit: str, *others: str, again: bool = False, is_plain: bool = False
    ) -> str:
        """`is_plain` leaves the toolkit to the solver."""
        name = _conda_name(toolkit)
        if again and self.env.manager == "pixi":
            return self.conda_reinstall([{"name": each} for each in (name, *others)])
        # A channel may still hold 0.1, which would bring a PyTorch of its own.
        spec = f"{name}>=0.2" if is_plain else f"{name} >=0.2 {toolkit}*"
        # No conda-forge: given that, conda also updates openssl.
        ours = self._conda_channel(self._channel(_conda_file(toolkit)))
        return self._install([spec, *others], [ours], again=again)

    def conda_install(self, *specs: str, cuda: str | None = None) -> str:
        """`cuda` is the driver to solve for, where the solver would not see that by itself."""
        ours = self._conda_channel(self._channel("*/apex-pytorch-*"))
        channels = [ours] * any("apex" in spec for spec in specs) + [UPSTREAM]
        return self._install(specs, channels, cuda)

    def conda_keep(self, record: Record, cuda: str | None = None) -> str:
        return self._install([_exact(record)], self._sources([record]), cuda)

    def conda_reinstall(self, records: list[Record], cuda: str | None = None) -> str:
        if self.env.manager == "pixi":
            name = self._pixi_facts().get("environment_name", "default")
            names = (record["name"] for record in records)
            return self._override(cuda) + self._pixi("reinstall", "-e", name, *names)
        return self._install([*map(_exact, records)], self._sources(records), cuda, again=True)

    def _sources(self, records: list[Record]) -> list[str]:
        """Return the channels that these packages came from."""
        urls = (channel.of_record(record) or UPSTREAM for record in records)
        names = (UPSTREAM if url.endswith(UPSTREAM) else self._conda_channel(url) for url in urls)
        return list(dict.fromkeys(names))

    def _install(
        self,
        specs: Sequence[str],
        channels: list[str],
        cuda: str | None = None,
        again: bool = False,
    ) -> str:
        if self.env.manager == "pixi":
            # With --prepend, pixi would throw its lock away and update PyTorch.
            add = self._pixi("workspace", "channel", "add", "--no-install")
            is_ours = any("apex" in spec for spec in specs)
            return chain(
                f"{add} {channels[0]}" if is_ours else None,
                cuda and self._pixi("workspace", "system-requirements", "add", "cuda", cuda),
                self._override(cuda) + self._pixi("add", *specs),
            )
        # The user's own list of channels may hold our name unmapped.
        start = self._conda("install", *["--force-reinstall"] * again, "--override-channels")
        options = " ".join(f"-c {name}" for name in channels)
        return f"{self._override(cuda)}{start} {options} {line(*specs)}"

    def pixi_pypi(self, spec: str) -> str:
        return self._pixi("add", "--pypi", spec)

    def conda_remove(self, *names: str) -> str:
        """Removes these alone, and nothing that depends on them."""
        if self.env.manager == "pixi":
            return self._pixi("remove", names[0])
        return self._conda("remove", "--force", *names)

    @staticmethod
    def _override(cuda: str | None) -> str:
        return f"CONDA_OVERRIDE_CUDA={shlex.quote(cuda)} " if cuda else ""

    def _conda(self, verb: str, *words: str) -> str:
        name, (last, last_name) = self.env.manager, self.env.last_tool
        places = [
            name,
            last if last_name == name else None,
            os.environ.get("CONDA_EXE" if name == "conda" else "MAMBA_EXE"),
            # Any of the three can work on the others' environments.
            *("conda", "mamba", "micromamba"),
        ]
        tool = next((place for place in places if place and shutil.which(place)), name)
        return line(tool, verb, "--yes", "--prefix", self.env.conda or "", *words)

    def _pixi_facts(self) -> Record:
        return read_json(Path(self.env.conda or "", "conda-meta/pixi"))

    def _pixi(self, verb: str, *words: str) -> str:
        manifest = self._pixi_facts().get("manifest_path", "")
        if not os.path.exists(manifest):  # The workspace has moved.
            manifest = os.path.normpath(f"{self.env.conda}/../../..")
        tool = "pixi" if shutil.which("pixi") else os.environ.get("PIXI_EXE", "pixi")
        return line(tool, verb, "--manifest-path", manifest, *words)
