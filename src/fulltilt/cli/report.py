"""What `train` and `resume` print at the end."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fulltilt.runs.run import Run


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
    print(f"Saved in {run.path}")
