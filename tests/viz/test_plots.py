import json
from pathlib import Path

import pytest

from fulltilt.cli import main
from fulltilt.profiling.clock import PHASES
from fulltilt.viz import plots


def write_run(path, column, values=(3, 2, 1)):
    folder = Path(path)
    folder.mkdir(parents=True)
    config = {"algorithm": "a", "source": {"name": "log"}, "validation_metric": column}
    (folder / "config.json").write_text(json.dumps(config | {"loop": "dataset"}))
    rows = "".join(f"{step},{step},{value}\n" for step, value in enumerate(values, 1))
    (folder / "metrics.csv").write_text(f"steps,wall_seconds,{column}\n{rows}")
    summary = dict.fromkeys(("steps", "updates", "wall_seconds", "peak_memory_bytes"), 3)
    summary |= {"status": "finished", "phase_seconds": dict.fromkeys((*PHASES, "overhead"), 1)}
    (folder / "summary.json").write_text(json.dumps(summary))


@pytest.fixture
def drawn(monkeypatch):
    """The last value of each line that `plot` draws against steps, by the label of its panel."""
    found = {}

    def save(page, out):
        for axes in filter(lambda axes: axes.get_ylabel(), page.axes):
            found[axes.get_ylabel()] = [line.get_ydata()[-1] for line in axes.lines]

    monkeypatch.setattr(plots, "save", save)
    return found


def test_runs_share_a_panel_only_if_they_share_a_measure(drawn):
    write_run("bc", "cloning_loss", (3, 1))
    write_run("cql", "bellman_error", (3, 2))
    write_run("iql", "bellman_error", (5, 4))
    write_run("sac", "eval_return", (7,))
    assert main(["plot", "cql", "bc", "iql", "sac"]) == 0
    assert drawn == {"bellman error": [2, 4], "cloning loss": [1], "return": [7]}


def test_a_group_and_a_run_with_different_losses_are_drawn(drawn):
    write_run("bc", "cloning_loss")
    write_run("group/seed-0", "bellman_error", (9, 2))
    write_run("group/seed-1", "bellman_error", (9, 4))
    grid = {"first_seed": 0, "seeds": 2, "over": {}}
    Path("group/group.json").write_text(json.dumps({"grid": grid, "failures": {}}))
    assert main(["plot", "group", "bc"]) == 0
    assert drawn == {"bellman error": [3], "cloning loss": [1]}


def test_a_run_with_no_rows_is_refused(capsys):
    write_run("empty", "cloning_loss", ())
    assert main(["plot", "empty"]) == 2
    assert "train for longer" in capsys.readouterr().err
