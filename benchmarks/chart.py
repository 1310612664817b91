"""Draws each GPU time as a multiple of its floor."""

from pathlib import Path
from typing import Any

# The JSON field, the label, the colour and the marker.
SERIES = (
    ("apex_on_h100", "NVIDIA's Apex (separate run, H100)", "#8c8c8c", "x"),
    ("torch", "torch", "#e69f00", "s"),
    ("compiled", "torch.compile", "#009e73", "^"),
    ("ours", "ours", "#0060c0", "o"),
)
# Bytes a microsecond, on the card that ran Apex.
H100_BANDWIDTH = 3.04e6


def over_floor(row: dict[str, Any], key: str) -> float:
    return row[key] / (row["bytes"] / H100_BANDWIDTH if key == "apex_on_h100" else row["floor"])


def draw(report: dict[str, Any], path: Path) -> None:
    """Draw the rows for which Apex's time is known. If there are none, draw every GPU row."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rows = [row for row in report["rows"] if row["clock"] == "gpu"]
    rows = [row for row in rows if row["apex_on_h100"]] or rows
    figure = Figure((9, 1.4 + 0.27 * len(rows)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="black", linewidth=1)
    for key, label, colour, marker in SERIES:
        if points := [(over_floor(r, key), i) for i, r in enumerate(rows) if r.get(key)]:
            ratios, places = zip(*points, strict=True)
            axes.scatter(ratios, places, color=colour, marker=marker, label=label, zorder=3)
    axes.set_xscale("log")
    ticks = [tick for tick in (1, 1.5, 2, 3, 5, 10, 20, 50) if tick <= axes.get_xlim()[1]]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.set_yticks(range(len(rows)), [row["case"].removesuffix(" bfloat16") for row in rows])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_xlabel("GPU time over the memory floor (less is faster)")
    axes.set_title(f"{report['gpu']}, torch {report['torch']}", fontsize="medium")
    axes.grid(color="#e4e4e4")
    figure.legend(loc="outside lower center", ncols=len(SERIES), frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    # An SVG file keeps its text as text, and is the same for the same figures.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "apex"}):
        figure.savefig(path, dpi=150, metadata=None if path.suffix != ".svg" else {"Date": None})
