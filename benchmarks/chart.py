"""The comparison as two bar charts."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from contenders import Contender
from matplotlib.figure import Figure

_OURS, _THEIRS = "#2f6fde", "#9aa3af"
_PANELS = {
    "steps_per_s": "Steps per second, 64 flows in flight (more is better)",
    "p50_ms": "One flow, in ms (less is better)",
}


def draw(results: Mapping[Contender, Mapping[str, float]], path: Path) -> None:
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "w9", "font.size": 9})
    figure = Figure(figsize=(10, 0.8 + 0.3 * len(results)), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True, width_ratios=[3, 2])
    colours = [_OURS if each.is_ours else _THEIRS for each in results]
    for panel, (name, title) in zip(panels, _PANELS.items(), strict=True):
        bars = panel.barh([each.name for each in results], [row[name] for row in results.values()], color=colours)
        panel.bar_label(bars, fmt="{:,.0f}", padding=3)
        panel.set_title(title, loc="left", fontsize=10)
        panel.set_xticks([])
        panel.margins(x=0.12, y=0.01)
        panel.tick_params(length=0)
        panel.spines[:].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)
