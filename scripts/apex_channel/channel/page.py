"""A channel's index.html. It is one file, and asks no other host for anything."""

import base64
import hashlib
import html
import shlex
from collections.abc import Iterable, Sequence
from importlib.resources import files
from typing import Any

from rattler import Version
from rattler.exceptions import InvalidVersionError

from apex_channel.channel.catalog import (
    EMULATED,
    RESTORED,
    STRANDED,
    Catalog,
    Entry,
    Trial,
    latest,
    top,
)
from apex_channel.channel.packages import Records, name_parts, rank
from apex_channel.channel.wheels import Wheels, folder_of, id_of, preferred, toolkit_of, version_of
from apex_channel.net.network import UPSTREAM_CHANNEL
from apex_channel.util.junit import counts_text
from apex_channel.util.layout import CHANNEL_NAME
from apex_channel.util.platforms import SUFFIXES, platform_in

PAGE = "index.html"
PAIR, ROCM_PAIR = "apex-pytorch", "apex-rocm-pytorch"
URL = "<url>"  # Stands for the channel's in a command.
CONDA, PIXI = f"conda install -c {URL}", f"pixi workspace channel add {URL} && pixi add"
MARK = '<meta name="generator" content="apex-channel">'


class Html(str):
    """Markup. Any other text is escaped wherever it is put."""


def tag(name: str, *children: str, **attributes: str) -> Html:
    pairs = "".join(f' {key.rstrip("_")}="{html.escape(one)}"' for key, one in attributes.items())
    inner = "".join(one if isinstance(one, Html) else html.escape(one) for one in children)
    return Html(f"<{name}{pairs}>{inner}</{name}>")


def may_replace(data: bytes | None) -> bool:
    """A page that the channel's owner has put there stays."""
    return data is None or MARK.encode() in data


def render(catalog: Catalog, index: Records, urls: Sequence[str], wheels: Wheels) -> bytes:
    live = catalog.live(index)
    current = sorted(latest(live, index), key=lambda entry: _order(entry["id"]))
    body = [tag("h1", CHANNEL_NAME)]
    if current:
        body += _install(current, index, wheels, urls) + _grid(current) + _pip(wheels, urls[0])
        body += [tag("h2", "What was tested"), *(_variant(one, urls[0]) for one in current)]
    else:
        body += [tag("p", "No variant is published here."), *_pip(wheels, urls[0])]
    body += _others(index.keys() - {file for entry in current for file in entry["packages"]})
    body += _yanks(catalog, wheels)
    own = files(__package__)
    style, script = (own.joinpath(f"page.{one}").read_text("utf-8") for one in ("css", "js"))
    policy = f"img-src data:; style-src {_hash(style)}; script-src {_hash(script)}"
    head = [
        '<meta charset="utf-8">',
        MARK,
        f'<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; {policy}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        '<link rel="icon" href="data:,">',
        tag("title", CHANNEL_NAME),
        tag("style", Html(style)),
    ]
    lines = ["<!doctype html>", '<html lang="en">', *head, "<main>", *body, "</main>"]
    return "\n".join([*lines, tag("script", Html(script)), "</html>\n"]).encode(errors="replace")


def _install(
    entries: Sequence[Entry], index: Records, wheels: Wheels, urls: Sequence[str]
) -> list[Html]:
    lines = _lines_of_apex(entries, index, wheels) or _lines_of_any(entries)
    parts = [part for who, line in lines for part in (tag("p", who), _command(line, urls[0]))]
    for url in urls[1:]:
        parts.append(tag("p", "If the bucket is private, the channel is ", tag("code", url), "."))
    return parts


def _lines_of_apex(
    entries: Sequence[Entry], index: Records, wheels: Wheels
) -> list[tuple[str, str]]:
    """For each kind of user whom the channel can serve, who that is and their one line."""
    names = [name_parts(top(entry))[0] for entry in entries]
    pairs = [entry for entry, name in zip(entries, names, strict=True) if name == PAIR]
    pairs.sort(key=lambda entry: rank(index[top(entry)]), reverse=True)
    toolkits = [entry["id"].partition("-")[0] for entry in pairs]
    files = {toolkit_of(file): file for file in reversed(preferred(wheels))}
    lines = []
    if pairs:
        who = "You have PyTorch in a conda environment. It stays as it is, whatever installed it."
        lines.append((who, f"{CONDA} apex"))
        who = "You want a new environment, with a PyTorch that apex was tested beside."
        lines.append((who, f"conda create -n apex -c {URL} -c {UPSTREAM_CHANNEL} {PAIR}"))
    if ROCM_PAIR in names:
        rocm = "6 or later" if any(one["id"].startswith("rocm7") for one in entries) else "6"
        who = f"You have an AMD GPU, and a PyTorch for ROCm {rocm} in a conda environment."
        lines.append((who, f"{CONDA} apex-rocm"))
    if file := next((files[toolkit] for toolkit in toolkits if toolkit in files), None):
        lines.append(("You have PyTorch from pip, and no conda.", _pip_line(file)))
    if "cpu" in toolkits:
        lines.append(("You want no GPU code.", f'{CONDA} "apex=*=cpu*"'))
    if pairs:
        lines.append(("You have PyTorch in a pixi workspace.", f"{PIXI} apex"))
    return lines


def _lines_of_any(entries: Sequence[Entry]) -> list[tuple[str, str]]:
    """For a package that is built for each PyTorch, as an extension is."""
    name = shlex.quote(name_parts(top(entries[0]))[0])
    who = "The solver picks the build that fits your PyTorch and your driver. With conda:"
    return [(who, f"{CONDA} -c {UPSTREAM_CHANNEL} {name}"), ("With pixi:", f"{PIXI} {name}")]


def _pip_line(file: str) -> str:
    if not toolkit_of(file):
        return f"pip install --no-deps --no-cache-dir {URL}/{file}"
    return f'pip install --no-deps --index-url {URL}/{folder_of(file)} "apex=={version_of(file)}"'


def _pip(wheels: Wheels, url: str) -> list[Html]:
    parts = []
    for file, wheel in preferred(wheels).items():
        title = id_of(file).replace("-wheel", "") if toolkit_of(file) else "From source"
        parts += [tag("h3", title), _command(_pip_line(file), url)]
        parts += [tag("p", _wheel_tests(wheel["tests"]))] if toolkit_of(file) else []
    advice = "Install PyTorch first. Keep each line whole: the apex on PyPI is unrelated."
    return [tag("h2", "With pip"), tag("p", advice), *parts] if parts else []


def _wheel_tests(tests: list[dict[str, Any]]) -> str:
    """build-all runs the suite on the conda packages, and only a short check on their wheel."""
    sentences = []
    for is_short, words in ((False, "Tested with"), (True, "Passed a short check with")):
        runs = (run for run in tests if (run.get("by") == "build-all") == is_short)
        if torches := sorted({str(run.get("torch")) for run in runs}, key=_version):
            sentences.append(f"{words} PyTorch {', '.join(torches)}.")
    is_emulated = all("emulator" in run for run in tests)
    return " ".join(sentences + ["It has run only under qemu."] * is_emulated)


def _command(text: str, url: str) -> Html:
    before, _, after = text.partition(URL)
    line = tag("code", before, tag("span", shlex.quote(url), class_="url"), after)
    return tag("div", line, tag("button", "Copy", type="button", hidden=""), class_="command")


def _grid(entries: Sequence[Entry]) -> list[Html]:
    cells: dict[tuple[str, str], list[Html]] = {}
    for entry in entries:
        suffix = SUFFIXES[platform_in(entry["id"])]
        toolkit, _, minor = entry["id"].removesuffix(suffix).partition("-pytorch")
        if minor:
            kind, words = _status(entry)
            label = tag("b", name_parts(top(entry))[1]), tag("small", words)
            link = tag("a", *label, href=f"#{_anchor(entry)}", class_=kind)
            cells.setdefault((toolkit + suffix, minor), []).append(link)
    toolkits = list(dict.fromkeys(toolkit for toolkit, _ in cells))
    rows = [
        [minor, *(Html("".join(cells.get((toolkit, minor), ["·"]))) for toolkit in toolkits)]
        for minor in sorted({minor for _, minor in cells}, key=_version, reverse=True)
    ]
    return [tag("h2", "Variants"), _table(["PyTorch", *toolkits], rows, "grid")] if rows else []


def _status(entry: Entry) -> tuple[str, str]:
    trials = entry["trials"]
    if not all(trial["passed"] for trial in trials):
        return "failed", "tests failed"
    if gpus := sorted({_gpu(trial) for trial in trials if trial["gpu_tests"]["passed"]}):
        return "tested", f"tested on {', '.join(gpus)}"
    if not trials:
        return "unknown", "no record of tests"
    if all(trial["by"] == EMULATED for trial in trials):
        return "partly", "run only under qemu"
    is_for_cpu = entry["id"].startswith("cpu-")
    return ("tested", "tested") if is_for_cpu else ("partly", "not run on a GPU")


def _variant(entry: Entry, url: str) -> Html:
    name, version, build = name_parts(top(entry))
    spec = shlex.quote(f"{name}=={version}={build}")
    parts = [tag("h3", entry["id"]), _command(f"{CONDA} -c {UPSTREAM_CHANNEL} {spec}", url)]
    rows = [
        [
            trial["by"],
            tag("span", "passed") if trial["passed"] else tag("b", "failed", class_="failed"),
            trial["python"] or "-",
            _gpu(trial),
            counts_text(trial["tests"]) or "-",
            counts_text(trial["gpu_tests"]) or "-",
            (trial["date"] or "-").partition("T")[0],
        ]
        for trial in entry["trials"]
    ]
    headers = ["By", "Result", "Python", "GPU", "Tests", "Of those, GPU tests", "Date"]
    parts.append(_table(headers, rows) if rows else tag("p", "There is no record of its tests."))
    for file in entry["tested_with"]:
        words = f"build-all tested it with another build of {file}, of the same inputs."
        parts.append(tag("p", words))
    return tag("section", *parts, _files(entry["packages"]), id=_anchor(entry))


def _others(names: set[str]) -> list[Html]:
    summary = tag("summary", f"Earlier builds and other packages: {len(names)}")
    return [tag("details", summary, _files(sorted(names)))] if names else []


def _yanks(catalog: Catalog, wheels: Wheels) -> list[Html]:
    reasons = {STRANDED: "It needs a yanked package."}
    rows = [
        [file, yank["date"].partition("T")[0], reasons.get(yank["state"], yank["reason"])]
        for file, yank in sorted(catalog.yanks.items())
        if yank["state"] != RESTORED
    ]
    rows += [[f, "-", one["yanked"]] for f, one in wheels.items() if one["yanked"] is not None]
    return [tag("h2", "Yanked"), _table(["Package", "Date", "Reason"], rows)] if rows else []


def _files(names: Iterable[str]) -> Html:
    return tag("ul", *(tag("li", name) for name in names), class_="files")


def _table(headers: Sequence[str], rows: Sequence[Sequence[str]], kind: str = "plain") -> Html:
    head = tag("tr", *(tag("th", header, scope="col") for header in headers))
    lines = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", head, *lines, class_=kind), class_="scroll")


def _gpu(trial: Trial) -> str:
    return trial["gpu"] or ("an unnamed GPU" if trial["gpu_tests"]["passed"] else "none")


def _order(variant: str) -> tuple[object, ...]:
    kinds = platform_in(variant), "-pytorch" not in variant, not variant.startswith("cpu-")
    return kinds, _version(variant), variant


def _version(text: str) -> Version:
    """A record may hold any text, and that must not stop the page."""
    try:
        return Version(text)
    except InvalidVersionError:
        return Version("0")


def _anchor(entry: Entry) -> str:
    return "-".join(name_parts(top(entry)))


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
