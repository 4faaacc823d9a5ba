"""What several commands print."""

import shutil
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from fulltilt.core.figures import figure
from fulltilt.profiling.clock import in_a_line

if TYPE_CHECKING:
    from fulltilt.runs.run import Run
    from fulltilt.sweeps.group import Group


def print_list(title: str, items: Sequence[str]) -> None:
    """Prints wrapped bullet points under a title, or nothing if there are none."""
    if not items:
        return
    print(f"\n{title}")
    indent = " " * (len(title) - len(title.lstrip()) + 2)
    columns = min(shutil.get_terminal_size((100, 0)).columns, 100)
    for item in items:
        lines = textwrap.wrap(item, max(columns - 6, 20), break_on_hyphens=False)
        print(f"{indent}- " + f"\n{indent}  ".join(lines))


def print_ending(run: "Run") -> None:
    summary = run.summary
    wall = summary["wall_seconds"]
    print(
        f"{summary['status'].capitalize()}: {summary['steps']:,} steps and {summary['updates']:,} "
        f"updates in {wall:,.1f} s ({summary['steps_per_second']:,.0f} steps/s while training)."
    )
    print(in_a_line(summary["phase_seconds"]))
    if summary["best_return"] is not None:
        best = figure(summary["best_return"])
        print(f"Best evaluation: {best} at step {summary['best_steps']:,}.")
    if "best_validation" in summary:
        print(
            f"Best validation: {run.algo.validation_metric} {figure(summary['best_validation'])} "
            f"at step {summary['best_validation_steps']:,}."
        )
    print(f"Saved in {run.path}")


def print_table(rows: Sequence[Sequence[str]], indent: str = "") -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(indent + "  ".join(map(str.ljust, row, widths)).rstrip())


def print_group(group: "Group") -> int:
    """Prints a sweep's ranking and failures. Returns the exit status."""
    from fulltilt.runs.folder import RunFolder
    from fulltilt.sweeps.folder import GroupFolder
    from fulltilt.sweeps.grid import text_of

    entries = group.ranking()
    if measure := entries[0].measure:
        rows = [["Rank", *entries[0].settings, measure, "95% interval", "Each seed"]]
        for rank, entry in enumerate(entries, start=1):
            interval = f"{_shown(entry.low)} to {_shown(entry.high)}" if entry.scores[1:] else ""
            seeds = [_shown(score) for score in entry.scores]
            if entry.missing:
                seeds.append(f"{entry.missing} without a score")
            settings = map(text_of, entry.settings.values())
            rows.append([str(rank), *settings, _shown(entry.score), interval, "; ".join(seeds)])
        # A single combination has no rank.
        print_table(rows if len(entries) > 1 else [row[1:] for row in rows])
    else:
        print("The runs have no score to rank by. Give --env, or hold out data with --validation.")
    if phases := GroupFolder(RunFolder(group.path)).phase_seconds():
        print(in_a_line(phases))
    print(f"Saved in {group.path}")
    print_list("Failed:", [f"{name}: {why}" for name, why in group.failures.items()])
    return int(bool(group.failures))


def _shown(score: float | None) -> str:
    return "" if score is None else figure(score)
