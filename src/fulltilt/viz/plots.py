"""Learning curves as a picture."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from fulltilt.core.errors import InputError
from fulltilt.runs import metrics
from fulltilt.runs.folder import RunFolder
from fulltilt.runs.metrics import Rows
from fulltilt.system import files

FORMATS = ("png", "svg", "pdf")
_RETURNS = {"episode_return": "while training", "eval_return": "in evaluation"}
_FAINT: dict = {"linewidth": 1, "alpha": 0.45}
_MARKED: dict = {"linewidth": 2, "marker": "o", "markersize": 4}
_COUNTERS = ("steps", "updates", "wall_seconds", "steps_per_second")


class _Curves(NamedTuple):
    folder: RunFolder
    config: dict[str, Any]
    rows: Rows
    colour: str


def plot(folders: Sequence[RunFolder], out: Path, env: str | None = None) -> None:
    """Draws return against steps and against time. A run that has no returns shows a loss.

    Different losses cannot be compared, so each has a panel of its own. One run of a model also
    shows its contexts, in `env` or else in its own environment.
    """
    require_format(out)
    configs = [folder.read_config() for folder in folders]
    curves = [metrics.read(folder.metrics) for folder in folders]
    panels: dict[str, list[int]] = {}
    for index, (folder, rows) in enumerate(zip(folders, curves, strict=True)):
        panels.setdefault(measure_of(folder, rows), []).append(index)

    contexts = None
    if len(folders) == 1 and configs[0].get("planner_hints"):
        # Only now, since it loads JAX.
        from fulltilt.viz import context_plot

        contexts = context_plot.of_run(folders[0].path, env)
    count = len(panels) + (1 if contexts else 0)
    page = Figure(figsize=(10, 4.2 * count), layout="constrained")
    figures = page.subfigures(count, squeeze=False)[:, 0]
    if contexts:
        context_plot.draw(figures[-1], contexts)
    for figure, (measure, indices) in zip(figures, panels.items(), strict=False):
        runs = [_Curves(folders[i], configs[i], curves[i], f"C{i}") for i in indices]
        _draw_panel(figure, measure, runs)
    save(page, out)


def _draw_panel(figure: SubFigure, measure: str, runs: Sequence[_Curves]) -> None:
    columns = columns_of(measure, [run.rows for run in runs])
    by_steps, by_time = figure.subplots(1, 2, sharey=True)
    handles = []
    for folder, config, rows, colour in runs:
        for column in columns:
            _draw(by_steps, rows, "steps", column, colour, _style(column, columns))
            _draw(by_time, rows, "wall_seconds", column, colour, _style(column, columns))
        with files.reading(folder.config):
            name = f"{config['algorithm']} on {config['source']['name']} ({folder.path})"
        handles.append(Line2D([], [], color=colour, linewidth=3, label=name))
    handles += [
        Line2D([], [], color="0.3", label=_legend_text(column), **_style(column, columns))
        for column in columns
    ]
    label(by_steps, by_time, [run.config for run in runs], measure)
    legend = figure.legend(handles=handles, loc="outside lower center", ncols=2, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)


def require_format(out: Path) -> None:
    if out.suffix.lower().lstrip(".") not in FORMATS:
        raise InputError(f"Cannot draw {out}. End its name with .{', .'.join(FORMATS)}.")


def label(by_steps: Axes, by_time: Axes, configs: Sequence[dict[str, Any]], column: str) -> None:
    """Labels and styles a pair of axes that show one column of the metrics."""
    units = {"updates" if config.get("loop") == "dataset" else "steps" for config in configs}
    by_steps.set(
        xlabel=" or ".join(sorted(units)),
        ylabel=f"return {_RETURNS[column]}" if column in _RETURNS else column.replace("_", " "),
        yscale="log" if column.endswith("bellman_error") else "linear",
    )
    by_steps.xaxis.set_major_formatter(EngFormatter(sep=""))
    by_time.set(xlabel="wall time (s)")
    for axes in (by_steps, by_time):
        axes.set_xlim(left=0)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)


def save(page: Figure, out: Path) -> None:
    with files.replacing(out) as temporary:
        page.savefig(temporary, format=out.suffix.lower().lstrip("."), dpi=130)


def measure_of(folder: RunFolder, rows: Rows) -> str:
    """What a run's curve shows: "return" if it has returns, or else the metric of its fit."""
    present = list(dict.fromkeys(name for row in rows for name in row))
    if any(name in _RETURNS for name in present):
        return "return"
    validated = folder.validation_metrics()
    own = [name for name in present if name not in _COUNTERS]
    if not own:
        raise InputError(
            f"{folder.path} has no curve to draw: no episode has ended in it, and it has made no "
            "update. Let it train for longer."
        )
    return min(own, key=lambda name: (name not in validated, "loss" not in name))


def columns_of(measure: str, curves: Sequence[Rows]) -> list[str]:
    """The columns of a measure that any run has: training's first, and then evaluation's."""
    names = _RETURNS if measure == "return" else (measure, f"validation_{measure}")
    return [name for name in names if any(name in row for rows in curves for row in rows)]


def _legend_text(column: str) -> str:
    held_out = column.startswith("validation_")
    return _RETURNS.get(column, "on held-out episodes" if held_out else "while training")


def _style(column: str, columns: list[str]) -> dict:
    if column.startswith(("eval_", "validation_")):
        return _MARKED
    return _FAINT if len(columns) > 1 else {}


def _draw(axes: Axes, rows: Rows, x: str, y: str, colour: str, style: dict) -> None:
    points = [row for row in rows if x in row and y in row]
    # A line through one point would show nothing.
    style = style | {"marker": "o"} if len(points) == 1 else style
    axes.plot([row[x] for row in points], [row[y] for row in points], color=colour, **style)
