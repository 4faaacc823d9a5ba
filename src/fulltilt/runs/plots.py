"""Learning curves as a picture."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from fulltilt.core.errors import InputError
from fulltilt.runs import files, metrics
from fulltilt.runs.folder import RunFolder
from fulltilt.runs.metrics import Rows

FORMATS = ("png", "svg", "pdf")
_RETURNS = {"episode_return": "while training", "eval_return": "in evaluation"}
_FAINT: dict = {"linewidth": 1, "alpha": 0.45}
_MARKED: dict = {"linewidth": 2, "marker": "o", "markersize": 4}


def plot(folders: Sequence[RunFolder], out: Path, env: str | None = None) -> None:
    """Returns against steps and against time. Runs that have no returns show a loss.

    One run of a model also shows its contexts, in `env` or else in its own environment.
    """
    require_format(out)
    configs = [folder.read_config() for folder in folders]
    curves = [metrics.read(folder.metrics) for folder in folders]
    columns = columns_to_draw(folders, curves)

    learned = None
    if len(folders) == 1 and configs[0].get("planner_hints"):
        # Only now, since it loads JAX.
        from fulltilt.runs import contexts

        learned = contexts.of_run(folders[0].path, env)
    page = Figure(figsize=(10, 8.4 if learned else 4.2), layout="constrained")
    figure, *below = page.subfigures(2 if learned else 1, squeeze=False)[:, 0]
    if learned:
        contexts.draw(below[0], learned)
    by_steps, by_time = figure.subplots(1, 2, sharey=True)
    handles = []
    for index, (folder, config, rows) in enumerate(zip(folders, configs, curves, strict=True)):
        colour = f"C{index}"
        for column in columns:
            _draw(by_steps, rows, "steps", column, colour, _style(column, columns))
            _draw(by_time, rows, "wall_seconds", column, colour, _style(column, columns))
        with files.reading(folder.config):
            name = f"{config['algorithm']} on {config['source']['name']} ({folder.path})"
        handles.append(Line2D([], [], color=colour, linewidth=3, label=name))
    handles += [
        Line2D([], [], color="0.3", label=_label(column), **_style(column, columns))
        for column in columns
    ]
    label(by_steps, by_time, configs, "return" if columns[0] in _RETURNS else columns[0])
    legend = figure.legend(handles=handles, loc="outside lower center", ncols=2, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    save(page, out)


def require_format(out: Path) -> None:
    if out.suffix.lower().lstrip(".") not in FORMATS:
        raise InputError(f"Cannot draw {out}. End its name with .{', .'.join(FORMATS)}.")


def label(by_steps: Axes, by_time: Axes, configs: Sequence[dict[str, Any]], column: str) -> None:
    offline = all(config.get("loop") == "dataset" for config in configs)
    by_steps.set(
        xlabel="updates" if offline else "steps",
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


def columns_to_draw(folders: Sequence[RunFolder], curves: list[Rows]) -> list[str]:
    present = [dict.fromkeys(name for row in rows for name in row) for rows in curves]
    returns = [name for name in _RETURNS if any(name in names for names in present)]
    judged = [name for name in present[0] if name in folders[0].validation_metrics()]
    columns = returns or (judged or [name for name in present[0] if "loss" in name])[:1]
    for folder, names in zip(folders, present, strict=True):
        if not any(column in names for column in columns):
            raise InputError(
                f"{folder.path} has no {'return' if returns else 'curve'} to draw. Let it train "
                "for longer, or with an environment to evaluate in (--env)."
            )
    held_out = f"validation_{columns[0]}"
    return columns + [held_out] * any(held_out in names for names in present)


def _label(column: str) -> str:
    held_out = column.startswith("validation_")
    return _RETURNS.get(column, "on held-out episodes" if held_out else "while training")


def _style(column: str, columns: list[str]) -> dict:
    if column.startswith(("eval_", "validation_")):
        return _MARKED
    return _FAINT if len(columns) > 1 else {}


def _draw(axes: Axes, rows: Rows, x: str, y: str, colour: str, style: dict) -> None:
    points = [row for row in rows if x in row and y in row]
    axes.plot([row[x] for row in points], [row[y] for row in points], color=colour, **style)
