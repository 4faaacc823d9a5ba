"""Plots of sweeps: the interquartile mean of each setting, and where its time went."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from fulltilt.core.errors import InputError, counted
from fulltilt.profiling.clock import PHASES
from fulltilt.runs import metrics
from fulltilt.runs.folder import RunFolder
from fulltilt.sweeps.folder import GroupFolder
from fulltilt.sweeps.ranking import interquartile_mean, interval
from fulltilt.system import files
from fulltilt.viz import plots

# As many as there are colours.
MOST_SETTINGS = 10
_POINTS, _FEWEST_EVALUATIONS = 100, 3
# The colours of the phases, which differ from those of the curves.
_COLOURS = ("#b3b3b3", "#66c2a5", "#fc8d62", "#e78ac3", "#e5c494", "#8da0cb", "#ffd92f", "#a6d854")


class _Setting(NamedTuple):
    """One combination of settings, with the folder and the metrics of each seed."""

    label: str
    folders: list[RunFolder]
    curves: list[metrics.Rows]


def plot(folders: Sequence[RunFolder], out: Path) -> None:
    """Draws sweeps in one figure. A single run among them counts as a sweep of one."""
    plots.require_format(out)
    settings = [x for folder in folders for x in _settings(folder, named=len(folders) > 1)]
    if not settings:
        raise InputError(f"No run in {folders[0].path} has a curve yet. Let them train for longer.")
    panels: dict[str, dict[str, _Setting]] = {}
    for index, setting in enumerate(settings):
        rows = [row for curve in setting.curves for row in curve]
        panels.setdefault(plots.measure_of(setting.folders[0], rows), {})[f"C{index}"] = setting
    heights = [*(4.2 + 0.15 * len(x) for x in panels.values()), 1.4 + 0.3 * len(settings)]
    page = Figure(figsize=(10, sum(heights)), layout="constrained")
    *above, below = page.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    for figure, (measure, by_colour) in zip(above, panels.items(), strict=True):
        _draw_panel(figure, measure, by_colour)
    above[0].suptitle(
        "Interquartile mean over seeds, with its 95% bootstrap interval", size="medium"
    )
    _draw_phases(below.subplots(), settings)
    below.legend(loc="outside lower center", ncols=5, frameon=False)
    plots.save(page, out)


def _draw_panel(figure: SubFigure, measure: str, by_colour: dict[str, _Setting]) -> None:
    settings = list(by_colour.values())
    column = _column(measure, settings)
    by_steps, by_time = figure.subplots(1, 2, sharey=True)
    for colour, setting in by_colour.items():
        _draw_band(by_steps, setting, "steps", column, colour)
        _draw_band(by_time, setting, "wall_seconds", column, colour)
    plots.label(by_steps, by_time, [x.folders[0].read_config() for x in settings], column)
    names = [f"{x.label} ({counted(len(x.curves), 'seed')})" for x in settings]
    legend = figure.legend(
        by_steps.lines, names, loc="outside lower center", ncols=2, frameon=False
    )
    for text in legend.get_texts():
        text.set_parse_math(False)


def _settings(folder: RunFolder, *, named: bool) -> list[_Setting]:
    if not folder.group.exists():
        folder.read_config()
        return [_Setting(str(folder.path), [folder], [metrics.read(folder.metrics)])]
    group, found = GroupFolder(folder), []
    alike = {repr(same[0].changes): same for same in group.by_setting()}
    for entry in group.ranking()[:MOST_SETTINGS]:
        members = alike[repr(entry.settings)]
        label = members[0].label
        if named or not label:
            label = f"{folder.path} {label}"
        if runs := [(group.of(x), rows) for x in members if (rows := group.curve(x))]:
            found.append(_Setting(label.strip(), [x for x, _ in runs], [x for _, x in runs]))
    return found


def _column(measure: str, settings: Sequence[_Setting]) -> str:
    """The metric to draw: the preferred one of which every run has enough points."""
    curves = [rows for x in settings for rows in x.curves]
    columns = plots.columns_of(measure, curves)
    fewest = {name: min(sum(name in row for row in rows) for rows in curves) for name in columns}
    best = max(reversed(columns), key=lambda name: min(fewest[name], _FEWEST_EVALUATIONS))
    if not fewest[best]:
        raise InputError(
            f"These runs have no curve in common: some lack {' and some '.join(columns)}. Draw "
            "them apart."
        )
    return best


def _draw_band(axes: Axes, setting: _Setting, x: str, y: str, colour: str) -> None:
    """Draws the mean over seeds and its interval. A run that ended early keeps its last value."""
    runs = [np.array([(row[x], row[y]) for row in rows if y in row]).T for rows in setting.curves]
    at = np.linspace(max(run[0, 0] for run in runs), max(run[0, -1] for run in runs), _POINTS)
    values = np.array([np.interp(at, *run) for run in runs])
    marker = "o" if at[0] == at[-1] else ""
    axes.plot(at, interquartile_mean(values), color=colour, marker=marker)
    axes.fill_between(at, *interval(values), color=colour, alpha=0.18, linewidth=0)


def _draw_phases(axes: Axes, settings: Sequence[_Setting]) -> None:
    def mean(setting: _Setting, phase: str) -> float:
        with files.reading(setting.folders[0].summary):
            return float(np.mean([x["phase_seconds"][phase] for x in summaries[setting.label]]))

    summaries = {x.label: [folder.read_progress() for folder in x.folders] for x in settings}
    rows, left = np.arange(len(settings)), np.zeros(len(settings))
    for phase, colour in zip((*PHASES, "overhead"), (*_COLOURS, "#555555"), strict=True):
        if (seconds := np.array([mean(x, phase) for x in settings])).any():
            axes.barh(rows, seconds, left=left, color=colour, label=phase, height=0.7)
            left = left + seconds
    axes.set_yticks(rows, [x.label for x in settings], parse_math=False)
    axes.set(xlabel="where a run's time went (s, mean over seeds)", ylim=(len(rows) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
