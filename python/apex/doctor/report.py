"""The doctor's answer, as data and as text."""

from __future__ import annotations

import platform
from collections.abc import Iterator
from typing import Any

from apex._fit import numbers, too_old
from apex._installation.channel import without_secrets
from apex._installation.shell import preconditions
from apex.doctor.findings import Examination
from apex.doctor.notes import notes_on

FORMAT = 1
WHY_FAST = "it agreed with the base path in the check at import"
Report = dict[str, Any]


def as_data(examination: Examination) -> Report:
    env, machine, answers = examination.env, examination.machine, examination.answers
    driver, torch = machine.driver, examination.torch
    findings = examination.findings()
    notes = list(notes_on(examination))
    notes += dict.fromkeys(need for f in findings for need in preconditions(f.command or ""))
    report = {
        "format": FORMAT,
        "healthy": not findings,
        "system": {
            "processor": platform.machine(),
            "glibc": machine.glibc,
            "wsl": machine.is_wsl,
            "login_node": machine.is_login_node,
            "cuda_override": machine.override,
        },
        "driver": None,
        "gpus": [gpu._asdict() for gpu in [*driver.gpus, *machine.amd]],
        "environment": {
            "prefix": str(env.prefix),
            "manager": env.manager,
            "python": env.python,
            "python_version": env.facts.get("version"),
        },
        "torch": None,
        "apex": None,
        "kernels": [
            {key: run[key] for key in ("device", "error", "failure")}
            for run in answers.get("kernels", [])
        ],
        "findings": [finding._asdict() for finding in findings],
        "notes": notes,
    }
    if driver.cuda or driver.failure:
        report["driver"] = {
            "release": driver.release,
            "cuda": driver.cuda,
            "library": driver.library,
        }
    if torch:
        report["torch"] = {
            **torch._asdict(),
            "cxx11_abi": answers.get("cxx11_abi"),
            "source": env.torch.source if env.torch else "unknown",
            "architectures": examination.torch_code,
            "loads": "torch" in answers,
        }
    if env.apex:
        loads = "apex" in answers and env.apex is env.apexes[0]
        served = [torch.version] if torch and not (too_old(torch) or env.is_outdated) else []
        off = answers.get("fast_path_off")
        report["apex"] = {
            "version": env.apex.version,
            "location": str(env.apex.path),
            "pytorch": [".".join(map(str, numbers(version)[:2])) for version in served],
            "build": env.build._asdict() if env.build else None,
            "loads": loads,
            "fast_path": {"in_use": not off, "reason": off or WHY_FAST} if loads else None,
        }
    return _cleaned(report)


def _cleaned(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _cleaned(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_cleaned(item) for item in value]
    return without_secrets(value) if isinstance(value, str) else value


def as_text(report: Report) -> str:
    lines = [f"{label:<13}{text}" for label, text in _facts(report)]
    shown = set()
    for finding in report["findings"]:
        lines += ["", f"{finding['id']}: {finding['problem']}"]
        if command := finding["command"]:
            lines.append(
                "The command above mends this too." if command in shown else f"    {command}"
            )
            shown.add(command)
    lines += [""] * bool(report["notes"]) + [f"Note: {note}" for note in report["notes"]]
    count = len(report["findings"])
    verdicts = ["All is well.", "1 finding.", f"{count} findings. Mend the first, then ask again."]
    return "\n".join([*lines, "", verdicts[min(count, 2)]])


def _facts(report: Report) -> Iterator[tuple[str, str]]:
    system, driver, env = report["system"], report["driver"], report["environment"]
    kinds = [("WSL", system["wsl"]), ("login node", system["login_node"])]
    kinds.append((f"CONDA_OVERRIDE_CUDA={system['cuda_override']}", system["cuda_override"]))
    basics = system["processor"], f"glibc {system['glibc'] or 'absent'}"
    yield "System", ", ".join([*basics, *(kind for kind, on in kinds if on)])
    release = driver and f"NVIDIA {driver['release'] or 'of unknown release'}"
    yield "Driver", f"{release}, for CUDA up to {driver['cuda']}" if driver else "none from NVIDIA"
    for gpu in [f"{gpu['name']} ({gpu['architecture']})" for gpu in report["gpus"]] or ["none"]:
        yield "GPU", gpu
    yield "Environment", f"{env['prefix']} ({env['manager']}), Python {env['python_version']}"
    yield "PyTorch", _torch(report["torch"]) if report["torch"] else "not installed"
    yield "apex", _apex(report["apex"]) if report["apex"] else "not installed"
    if path := report["apex"] and report["apex"]["fast_path"]:
        yield "Path", f"the {'fast' if path['in_use'] else 'base'} path: {path['reason']}"
    for run in report["kernels"]:
        result = "failed" if run["failure"] else f"differs from float64 by {run['error']:.1e}"
        yield "Kernel", f"LayerNorm on {run['device']} {result}"
    if not report["kernels"]:
        yield "Kernel", "not run"


def _torch(torch: Report) -> str:
    backend = f"CUDA {torch['cuda']}" if torch["cuda"] else "the CPU"
    backend = f"ROCm {torch['hip']}" if torch["hip"] else backend
    source = "" if torch["source"] == "unknown" else f" from {torch['source']},"
    return f"{torch['version']} for {backend},{source} in {torch['location']}"


def _apex(apex: Report) -> str:
    build, parts = apex["build"], [f"{apex['version']} in {apex['location']}"]
    if build:
        parts.append(f"{build['packaging']} build for {build['toolkit']}")
        if build["architectures"]:
            parts.append(f"GPU code: {', '.join(build['architectures'])}")
    return f"\n{'':<13}".join(parts)
