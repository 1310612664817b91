"""Times apex against PyTorch. `python -m benchmarks --help` lists the options."""

import argparse
import importlib.util
import json
from collections.abc import Iterable
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import Any

import torch

from benchmarks import cases, chart, gpt2, language_model, timing
from benchmarks.case import Case

GPU_COLUMNS = ("floor", "ours", "torch", "compiled", "apex_on_h100")
CPU_COLUMNS = ("ours", "function", "torch")
bandwidth = cache(timing.copy_bandwidth)


def measure(case: Case, with_compiled: bool, rounds: int) -> dict[str, Any]:
    contenders = case.prepare()
    if not with_compiled:
        contenders.pop("compiled", None)
    if case.wall_calls:
        clock, times = "wall", timing.wall_times(contenders, case.wall_calls, rounds)
    else:
        clock, times = "gpu", timing.gpu_times(contenders)
        times.update(floor=case.least_bytes / bandwidth(), bytes=case.least_bytes)
    return {"case": case.name, "clock": clock, **times, "apex_on_h100": case.apex_on_h100}


def format_row(row: dict[str, Any], columns: tuple[str, ...]) -> str:
    base = "floor" if row["clock"] == "gpu" else "torch"
    cells = "".join(f"{row[key]:>13.1f}" if row.get(key) else " " * 13 for key in columns)
    return f"{row['case']:<54}{row['clock']:>5}{cells}  {row['ours'] / row[base]:.2f} x {base}"


def save(report: dict[str, Any], path: Path | None) -> None:
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(report, indent=2) + "\n")


def print_model(title: str, results: Iterable[tuple[str, Any]]) -> dict[str, dict[str, float]]:
    """Print each contender's figures as they come, or why it has none. Return the figures."""
    print(f"{title:<54}{'ms':>8}{'peak GiB':>10}{'loss':>8}")
    measured = {}
    for name, figures in results:
        if isinstance(figures, str):
            print(f"  {name:<52}{figures}")
            continue
        measured[name] = figures
        time, memory = figures["time"] / 1e3, figures["peak_bytes"] / 2**30
        print(f"  {name:<52}{time:>8.1f}{memory:>10.2f}{figures['loss']:>8.3f}", flush=True)
    return measured


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Time apex.")
    parser.add_argument("--only", metavar="GLOB", default="*", help="the cases to run, by name")
    sets = parser.add_mutually_exclusive_group()
    sets.add_argument("--sweep", action="store_true", help="add more widths and dtypes")
    sets.add_argument("--cpu", action="store_true", help="time the CPU instead of the GPU")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument(
        "--without",
        metavar="NAME",
        action="append",
        default=[],
        choices=language_model.CONTENDERS,
        help="leave a contender out of the head and the Llama step: %(choices)s",
    )
    parser.add_argument("--json", metavar="FILE", type=Path, help="also write the figures here")
    parser.add_argument("--chart", metavar="FILE", type=Path, help="draw them: .svg or .png")
    options = parser.parse_args()
    every = cases.cpu_cases() if options.cpu else cases.standard_cases()
    every += cases.sweep_cases() if options.sweep else []
    chosen = [case for case in every if fnmatch(case.name, options.only)]
    with_model = not options.cpu and fnmatch(gpt2.NAME, options.only)
    names = () if options.cpu else (language_model.HEAD, language_model.STEP)
    steps = [name for name in names if fnmatch(name, options.only)]
    if not chosen and not with_model and not steps:
        parser.error(f"no case matches {options.only!r}. Try a name such as 'LayerNorm*'.")
    if options.chart:
        if options.chart.suffix not in (".svg", ".png"):
            parser.error(f"cannot draw {options.chart}. End its name in .svg or .png.")
        if all(case.wall_calls for case in chosen):
            parser.error("the chart shows GPU times, and no chosen case has one. Leave it out.")
        if not importlib.util.find_spec("matplotlib"):
            parser.error("the chart needs matplotlib. Install it, or leave out --chart.")
    if not options.cpu and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU. Run this on a machine with one, or add --cpu.")

    rows: list[dict[str, Any]] = []
    columns: tuple[str, ...]
    if options.cpu:
        kind, columns = "cpu", CPU_COLUMNS
        device = f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    else:
        kind, columns, device = "gpu", GPU_COLUMNS, torch.cuda.get_device_name()
    report: dict[str, Any] = {kind: device, "torch": torch.__version__, "rows": rows}
    print(f"{device}, torch {torch.__version__}")

    def time_cases(some: list[Case]) -> None:
        if some:
            print(f"{'microseconds a call':<54}clock{''.join(f'{k:>13}' for k in columns)}  ours")
        for case in some:
            # The speed of a shared machine's memory drifts, so the CPU takes more rounds.
            rows.append(measure(case, not options.no_compile, 31 if options.cpu else 9))
            print(format_row(rows[-1], columns), flush=True)
            save(report, options.json)

    # All that the host's clock times comes first: the profiler leaves launches slower.
    time_cases([case for case in chosen if case.wall_calls])
    if with_model:
        report["model"] = print_model(gpt2.NAME, gpt2.measure(not options.no_compile).items())
        save(report, options.json)
    left_out = options.without + ["compiled"] * options.no_compile
    contenders = [name for name in language_model.CONTENDERS if name not in left_out]
    for name in steps:
        figures = print_model(name, language_model.measure(name, contenders))
        report.setdefault("steps", {})[name] = figures
        save(report, options.json)
    time_cases([case for case in chosen if not case.wall_calls])
    if options.chart:
        chart.draw(report, options.chart)
    if any(row["clock"] == "gpu" for row in rows):
        print(f"The floor is at the measured copy bandwidth, {bandwidth() / 1e6:.2f} TB/s.")
    if rows and not options.cpu:
        print("apex_on_h100 is NVIDIA's Apex, from a separate run on an H100 80GB HBM3.")


if __name__ == "__main__":
    main()
