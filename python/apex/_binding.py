"""Loads libapex-torch, which defines the operators in `torch.ops.apex`."""

from __future__ import annotations

from pathlib import Path

import torch

_STEM = "libapex-torch"


def library_folders() -> list[Path]:
    """Return the package's own lib/, then the lib/ that holds pythonX.Y/site-packages/apex."""
    package = Path(__file__).absolute().parent
    return [package / "lib", package.parent.parent.parent]


def find_binding(torch_version: str, folders: list[Path]) -> Path:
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
    raise ImportError(
        f"apex was built for PyTorch {', '.join(built)}, but {torch_version} is imported "
        f"from {Path(torch.__file__).parent}.\n"
        "If pip installed that one, run `pip uninstall torch`. Then run "
        f'`conda install --force-reinstall -c apex-channel apex "pytorch={built[-1]}"`.'
    )


def _load() -> None:
    path = find_binding(torch.__version__, library_folders())
    try:
        torch.ops.load_library(str(path))
    except OSError as error:
        raise ImportError(
            f"{path} does not load beside the PyTorch in {Path(torch.__file__).parent}.\n"
            "Install both from conda: run `pip uninstall torch` if pip installed it, then "
            "`conda install --force-reinstall -c apex-channel apex pytorch`."
        ) from error


_load()
ops = torch.ops.apex
