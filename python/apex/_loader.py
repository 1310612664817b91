"""Checks PyTorch and the installation, and loads the library that every build of apex has."""

from __future__ import annotations

import ctypes
from pathlib import Path

from apex import _build
from apex._fit import CPU_LIBRARY, Torch, find_library, library_folders, other_backend, too_old

ABI_VERSION = 1  # Of csrc/include/apex/abi.h.
_PACKAGE = Path(__file__).absolute().parent


def find(name: str) -> Path | None:
    """Return where this installation has libapex.so.1 or libapex-binding.so, if it has."""
    return find_library(_PACKAGE, name)


def _load() -> ctypes.CDLL:
    """Clients that guard the import rely on every failure being an ImportError."""
    torch = _import_torch()
    if problem := too_old(torch):
        raise ImportError(_advised(problem, "torch", torch))
    if problem := other_backend(torch, _build.read(_PACKAGE)):
        raise ImportError(_advised(problem, "apex", torch))
    if not (path := find(CPU_LIBRARY)):
        folders = " or ".join(map(str, library_folders(_PACKAGE)))
        raise ImportError(_advised(f"apex cannot find {CPU_LIBRARY} in {folders}.", "apex", torch))
    try:
        library = ctypes.CDLL(str(path))
        version = library.apex_abi_version()
    except (OSError, AttributeError, ValueError) as error:
        raise ImportError(_advised(f"apex cannot load {path}: {error}", "apex", torch)) from None
    if version != ABI_VERSION:
        cause = f"{path} is from another release of apex: its ABI is {version}, not {ABI_VERSION}."
        raise ImportError(_advised(cause, "apex", torch))
    return library


def _import_torch() -> Torch:
    try:
        import torch

        return Torch(
            str(torch.__version__),
            torch.version.cuda,
            torch.version.hip,
            str(Path(torch.__file__).parent),
        )
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "torch":
            message = _advised("apex needs PyTorch, which is not installed.", "torch")
            raise ModuleNotFoundError(message, name="torch") from None
        cause = f"apex needs PyTorch, which does not load: {type(error).__name__}: {error}"
        raise ImportError(_advised(cause, "torch")) from error


def _advised(cause: str, culprit: str, torch: Torch | None = None) -> str:
    doctor = "`python -m apex.doctor` checks the whole installation."
    try:
        from apex._installation.remedies import at_import

        return f"{cause}\n{at_import(culprit, torch)}\n{doctor}"
    except Exception:  # In a damaged installation the cause must still get through.
        return f"{cause}\nReinstall {culprit}. {doctor}"


cpu = _load()
