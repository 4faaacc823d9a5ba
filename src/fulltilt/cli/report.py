"""What several commands print."""

import shutil
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fulltilt.runs.run import Run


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
    phases = sorted(summary["phase_seconds"].items(), key=lambda phase: -phase[1])
    shares = (f"{name} {seconds / wall:.0%}" for name, seconds in phases if seconds >= wall / 100)
    print(f"Time: {', '.join(shares)}.")
    if summary["best_return"] is not None:
        print(f"Best evaluation: {summary['best_return']:,.1f} at step {summary['best_steps']:,}.")
    if "best_validation" in summary:
        print(
            f"Best validation: {run.algo.validation_metric} {summary['best_validation']:.4g} at "
            f"step {summary['best_validation_steps']:,}."
        )
    print(f"Saved in {run.path}")
