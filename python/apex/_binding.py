"""Loads libapex-torch, which defines the operators in `torch.ops.apex`."""

from __future__ import annotations

from pathlib import Path

import torch

_STEM = "libapex-torch"
_PACKAGE = Path(__file__).absolute().parent


def library_folders() -> list[Path]:
    """Return the package's own lib/, then the lib/ that holds pythonX.Y/site-packages/apex."""
    return [_PACKAGE / "lib", _PACKAGE.parent.parent.parent]


def rocm_release() -> str | None:
    """Return the ROCm release of an apex-rocm package, and None for any other."""
    marker = _PACKAGE / "rocm-release.txt"
    return marker.read_text().strip() if marker.exists() else None


def check_pip_torch(rocm: str) -> None:
    """Refuse a PyTorch that apex-rocm cannot serve. One for the CPU alone will do."""
    hip = torch.version.hip
    if torch.version.cuda:
        found = f"is built for CUDA {torch.version.cuda}"
    elif hip and hip.split(".")[0] != rocm.split(".")[0]:
        found = f"is built for ROCm {hip}"
    elif not torch.compiled_with_cxx11_abi():
        found = "uses the C++ ABI from before C++11"
    else:
        return
    raise ImportError(
        f"apex-rocm was built for ROCm {rocm}, but PyTorch {torch.__version__} {found}.\n"
        f"Install PyTorch's wheel for ROCm {rocm}, or replace apex-rocm with the package apex."
    )


def find_binding(torch_version: str, folders: list[Path], rocm: str | None = None) -> Path:
    """Return the binding for this PyTorch: one built for another minor release cannot load."""
    release = ".".join(torch_version.split(".")[:2])
    for folder in folders:
        if (path := folder / f"{_STEM}{release}.so").is_file():
            return path
    built = [path.stem[len(_STEM) :] for folder in folders for path in folder.glob(f"{_STEM}*.so")]
    if not built:
        raise ImportError(
            f"apex cannot find {_STEM}{release}.so in {' or '.join(map(str, folders))}.\n"
            "Install apex with `conda install -c apex-channel apex`, which brings it."
        )
    built.sort(key=lambda text: (len(text), text))
    if rocm:
        spec = f"apex-rocm=*=*_pytorch{release.replace('.', '')}_*"
        remedy = (
            f'Run `conda install -c apex-channel "{spec}"`, '
            f"or install PyTorch {built[-1]} for ROCm {rocm} with pip."
        )
    else:
        remedy = (
            "If pip installed that one, run `pip uninstall torch`. Then run "
            f'`conda install --force-reinstall -c apex-channel apex "pytorch={built[-1]}"`.'
        )
    raise ImportError(
        f"apex was built for PyTorch {', '.join(built)}, but {torch_version} is imported "
        f"from {Path(torch.__file__).parent}.\n{remedy}"
    )


def _load() -> None:
    if rocm := rocm_release():
        check_pip_torch(rocm)
    path = find_binding(torch.__version__, library_folders(), rocm)
    try:
        torch.ops.load_library(str(path))
    except OSError as error:
        raise ImportError(
            f"{path} does not load beside the PyTorch in {Path(torch.__file__).parent}.\n"
            "It needs a released PyTorch from conda-forge, or from pip since 2.7. Install one, "
            "then reinstall apex."
        ) from error


_load()
ops = torch.ops.apex
