import json
from pathlib import Path

import numpy as np
import pytest
from toys import Counter, Tally, train

import fulltilt as ft
from fulltilt.cli import main
from fulltilt.profiling.clock import PHASES
from fulltilt.viz.outliers import Drawn, view


def write_run(path, column, values=(3, 2, 1), **facts):
    folder = Path(path)
    folder.mkdir(parents=True)
    config = {"algorithm": "a", "source": {"name": "log"}, "validation_metric": column, "seed": 0}
    (folder / "config.json").write_text(json.dumps(config | {"loop": "dataset"} | facts))
    rows = "".join(f"{step},{step},{value}\n" for step, value in enumerate(values, 1))
    (folder / "metrics.csv").write_text(f"steps,wall_seconds,{column}\n{rows}")
    summary = dict.fromkeys(("steps", "updates", "wall_seconds", "peak_memory_bytes"), 3)
    summary |= {"status": "finished", "phase_seconds": dict.fromkeys((*PHASES, "overhead"), 1)}
    (folder / "summary.json").write_text(json.dumps(summary))


def drawn(figure):
    """The last value of each line against steps, by the label of its panel and then its own."""
    return {
        axes.get_ylabel(): {line.get_label(): line.get_ydata()[-1] for line in axes.lines}
        for axes in figure.axes
        if axes.get_ylabel()
    }


def test_runs_share_a_panel_only_if_they_share_a_measure():
    write_run("bc", "cloning_loss", (3, 1))
    write_run("cql", "bellman_error", (3, 2))
    write_run("iql", "bellman_error", (5, 4))
    write_run("sac", "eval_return", (7,))
    assert drawn(ft.plot(["cql", "bc", "iql", "sac"])) == {
        "bellman error": {"cql": 2, "iql": 4},
        "cloning loss": {"bc": 1},
        "return in evaluation": {"sac": 7},
    }


def test_a_group_and_a_run_with_different_losses_are_drawn():
    write_run("bc", "cloning_loss", algorithm="bc")
    write_run("group/seed-0", "bellman_error", (9, 2))
    write_run("group/seed-1", "bellman_error", (9, 4), seed=1)
    grid = {"first_seed": 0, "seeds": 3, "over": {}}
    Path("group/group.json").write_text(json.dumps({"grid": grid, "failures": {}}))
    figure = ft.plot([ft.Group("group"), "bc"])
    assert drawn(figure) == {
        "bellman error": {"a (2 seeds)": 3},
        "cloning loss": {"bc (1 seed)": 1},
    }
    assert "Not drawn: group/seed-2" in figure.subfigs[0].get_suptitle()


def test_a_folder_of_runs_is_labelled_by_what_differs_and_grouped_by_seed():
    def shop(path, value, seed, capacity, **settings):
        source = {"name": "Shop", "env_kwargs": {"capacity": capacity, "lead_time": 2}}
        settings = {"gamma": 0.9, "hidden": [8, 8]} | settings
        options = {"threads": seed + 1}
        facts = {"seed": seed, "source": source, "settings": settings, "options": options}
        write_run(f"runs/{path}", "info/fill_rate", (0, value), **facts)

    shop("a", 0.25, 0, 50)
    shop("deeper/b", 0.75, 1, 50, added_later=True)
    shop("c", 1.0, 0, 80, hidden=[4])
    write_run("runs/unlogged", "loss", source={"name": "Shop", "env_kwargs": {"lead_time": 2}})
    figure = ft.plot("runs", metric="info/fill_rate")
    assert drawn(figure)["info/fill_rate"] == {
        "hidden=8x8, capacity=50 (2 seeds)": 0.5,
        "hidden=4, capacity=80 (1 seed)": 1.0,
    }
    assert "Not drawn: runs/unlogged" in figure.get_suptitle()


def test_runs_of_one_seed_are_told_apart_by_their_options():
    for value, precision in enumerate(("float32", "bfloat16")):
        write_run(precision, "loss", (value,), options={"precision": precision, "threads": 1})
    lines = drawn(ft.plot(["float32", "bfloat16", "float32"]))["loss"]
    assert lines == {"precision=float32": 0, "precision=bfloat16": 1}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("empty", "train for longer"),
        ("shop --metric info/fill", "Did you mean info/fill_rate? They have: info/fill_rate."),
        ("shop --metric info/waste_of_stock", "--info-keys waste_of_stock"),
        ("nothing", "holds no run"),
    ],
)
def test_what_cannot_be_drawn_is_refused(line, message, capsys):
    write_run("empty", "cloning_loss", ())
    write_run("shop", "info/fill_rate")
    assert main(["plot", *line.split()]) == 2
    assert message in capsys.readouterr().err


def test_an_outlier_is_left_out_of_view_and_named():
    for name, values in {"a": (-9, -1), "b": (-8, -2), "c": (-9, -4000)}.items():
        write_run(name, "eval_return", values, algorithm=name)
    axes = ft.plot(["a", "b", "c"]).axes[0]
    assert axes.get_ylim() == pytest.approx((-9.4, -0.6))
    assert axes.get_title("left") == "Out of view: c reaches -4e+03"


RISE = np.linspace(-1500, -150, 20)


@pytest.mark.parametrize(
    ("curves", "worse", "shown"),
    [
        ([RISE, RISE - 1000], "low", None),
        ([RISE, RISE + 10, 1000 * RISE], "low", (-1500, -140)),
        ([np.r_[RISE, -1e5, RISE]], "low", (-1500, -150)),
        ([RISE, np.linspace(-1400, -30_000, 20)], "low", (-1500, -150)),
        ([RISE, [-160, -140, -150]], "low", None),
        # The one run that learns is no outlier, and nor is a rate that rises.
        ([[10, 20, 15], [12, 18, 11], [10, 300, 500]], "low", None),
        ([[0, 0.001, 0], [0.001, 0, 0], [0, 0.5, 1]], None, None),
        ([[0, 0, 0], [0, 0, 0], [0, 0, 700]], "low", None),
        ([[0.01, 0.02, 0.9, 0.01, 0.03]], "high", (0.01, 0.03)),
    ],
)
def test_what_counts_as_an_outlier(curves, worse, shown):
    assert view([Drawn(np.array(x, float)) for x in curves], worse) == shown


def test_one_seed_does_not_stretch_the_view_by_its_band():
    assert view([Drawn(RISE, np.r_[RISE, -1e6])], "low") == (-1500, -150)


@pytest.mark.every(2)
def test_a_run_with_no_folder_is_drawn_and_shows_itself_in_a_notebook():
    figure = ft.plot(train(Tally(), Counter, 20), metric="episode_length")
    assert drawn(figure) == {"episode length": {"run 1": 5}}
    assert figure._repr_png_().startswith(b"\x89PNG")
    # A figure that pyplot manages would be shown again at the end of the cell.
    assert figure.canvas.manager is None
