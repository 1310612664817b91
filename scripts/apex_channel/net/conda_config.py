"""Reads the network settings out of conda's and mamba's configuration."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ruamel.yaml.nodes import Node, ScalarNode, SequenceNode

from apex_channel.util.files import display
from apex_channel.util.yaml_file import YamlFile, is_null

NAMES_IN_A_FOLDER = (".condarc", "condarc", "condarc.d")


@dataclass(frozen=True)
class Setting:
    value: str = field(repr=False)  # It may hold a password.
    place: str  # Where a message sends the user to correct it.


@dataclass
class CondaConfig:
    """The keys that bear on reaching one channel. Each list is empty if its key is not set."""

    mirrored_channels: list[Setting] = field(default_factory=list)
    custom_channels: list[Setting] = field(default_factory=list)
    channel_alias: list[Setting] = field(default_factory=list)
    ssl_verify: list[Setting] = field(default_factory=list)
    proxy_servers: dict[str, Setting] = field(default_factory=dict)


def read_conda_config(channel: str) -> CondaConfig:
    config = CondaConfig()
    for path in _files():
        file = YamlFile.read(path)
        sections = {name: value for name, (_, value) in file.entries(file.parse()).items()}
        for key in ("mirrored_channels", "custom_channels"):
            if entry := file.entries(sections.get(key)).get(channel):
                setattr(config, key, _settings(file, key, entry[1]))
        for key in ("channel_alias", "ssl_verify"):
            if key in sections:
                setattr(config, key, _settings(file, key, sections[key]))
        for name, (_, value) in file.entries(sections.get("proxy_servers")).items():
            for setting in _settings(file, "proxy_servers", value):
                config.proxy_servers[name] = setting
    for key in ("channel_alias", "ssl_verify"):
        for variable in (f"MAMBA_{key.upper()}", f"CONDA_{key.upper()}"):
            if os.environ.get(variable):
                setattr(config, key, [Setting(os.environ[variable], variable)])
    return config


def _settings(file: YamlFile, key: str, node: Node) -> list[Setting]:
    settings = []
    for item in node.value if isinstance(node, SequenceNode) else [node]:
        if not isinstance(item, ScalarNode):
            raise file.error(item, f'"{key}" takes plain text here. Check the indentation.')
        if not is_null(item) and item.value.strip():
            place = f"{display(file.path)}:{item.start_mark.line + 1}: {key}"
            settings.append(Setting(os.path.expandvars(item.value.strip()), place))
    return settings


def _files() -> Iterator[Path]:
    """In conda's order: a later file overrides an earlier one."""
    get, home = os.environ.get, Path.home()
    installation = Path(exe).parent.parent if (exe := get("CONDA_EXE")) else None
    folders = [
        "/etc/conda",
        "/var/lib/conda",
        get("CONDA_ROOT") or installation,
        get("MAMBA_ROOT_PREFIX"),
        get("XDG_CONFIG_HOME") and Path(os.environ["XDG_CONFIG_HOME"], "conda"),
        home / ".config" / "conda",
        home / ".conda",
    ]
    places = [Path(folder, name) for folder in folders if folder for name in NAMES_IN_A_FOLDER]
    places += [home / ".condarc", home / ".mambarc"]
    if prefix := get("CONDA_PREFIX"):
        places += [Path(prefix, name) for name in NAMES_IN_A_FOLDER]
    places += [Path(os.path.expanduser(name)) for name in (get("CONDARC"), get("MAMBARC")) if name]
    for place in places:
        if os.path.isdir(place):
            yield from sorted(p for p in place.glob("*") if p.suffix in (".yml", ".yaml"))
        elif os.path.isfile(place):
            yield place
