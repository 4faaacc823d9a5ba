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
    if items:
        print(f"\n{title}")
    indent, width = (
        " " * (len(title) - len(title.lstrip()) + 2),
        shutil.get_terminal_size((100, 0))[0],
    )
    for item in items:
        lines = textwrap.wrap(item, max(min(width, 100) - 6, 20), break_on_hyphens=False)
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
    """Returns the exit status."""
    from fulltilt.runs.folder import RunFolder
    from fulltilt.sweeps.folder import GroupFolder
    from fulltilt.sweeps.grid import text_of

    standings = group.ranking()
    if measure := standings[0].measure:
        rows = [["Rank", *standings[0].settings, measure, "95% interval", "Each seed"]]
        for rank, x in enumerate(standings, start=1):
            spread = f"{_shown(x.low)} to {_shown(x.high)}" * (len(x.scores) > 1)
            seeds = [*map(_shown, x.scores), *[f"{x.missing} without a score"] * bool(x.missing)]
            settings = map(text_of, x.settings.values())
            rows.append([str(rank), *settings, _shown(x.score), spread, "; ".join(seeds)])
        print_table([row[len(standings) == 1 :] for row in rows])
    else:
        print("The runs have no score to rank by. Give --env, or hold out data with --validation.")
    if phases := GroupFolder(RunFolder(group.path)).phase_seconds():
        print(in_a_line(phases))
    print(f"Saved in {group.path}")
    print_list("Failed:", [f"{name}: {why}" for name, why in group.failures.items()])
    return int(bool(group.failures))


def _shown(score: float | None) -> str:
    return "" if score is None else figure(score)
