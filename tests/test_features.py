"""Every cell of the manual's table of features: a yes works, and a no is a clear refusal."""

import functools
import re
from pathlib import Path

import pytest
from journeys import ACTIONS, Journey

import fulltilt as ft
from fulltilt import algos

PAGE = Path(__file__).parents[1] / "docs" / "algorithms" / "README.md"
HEADER, _, *ROWS = (x[2:-2].split(" | ") for x in PAGE.read_text().splitlines() if x[:1] == "|")
TABLE = {
    re.search(r"(\w+)\.(md|py)", row[0])[1]: {
        column: {"yes": True, "no": False}[cell]
        for column, cell in zip(HEADER[1:], row[1:], strict=True)
    }
    for row in ROWS
}
# The algorithms that are meant for datasets, and so are checked on one.
OFFLINE = ("bc", "td3bc", "iql", "cql", "calql", "awac", "rebrac", "bcq", "dt")
OFFLINE += ("bear", "crr", "plas", "prdc", "mopo", "combo")

# Each check, with its column.
CHECKS = {
    "resume": ("Resume", Journey.resume),
    "evaluate": ("Evaluate", Journey.evaluate),
    "export": ("Export", Journey.export),
    "records": ("Doctor", Journey.doctor_on_its_folder),
    "doctor": ("Doctor", Journey.doctor),
    "seeds": ("Seeds", Journey.seeds),
    "devices": ("Two devices", Journey.two_devices),
    "masks": ("Masks", Journey.masks),
    "hindsight": ("Hindsight", Journey.hindsight),
    "schedules": ("Schedules", Journey.schedules),
    "agents": ("Agents", Journey.agents),
    "environment": ("Environment", functools.partial(Journey.learn_from, offline=False)),
    "dataset": ("Dataset", functools.partial(Journey.learn_from, offline=True)),
    **{k.lower(): (k, functools.partial(Journey.learn_from, space=x)) for k, x in ACTIONS.items()},
}
# These share one trained run, so they take their turn together, on one commit in 9.
TOGETHER, PERIOD = list(CHECKS)[:4], 9
# Each other "yes" runs on one in 5 of those commits. A "no" compiles little, and always runs.
OTHERS_PERIOD = 5 * PERIOD
# The cause that a refusal must give, for each column that has a "no".
REFUSALS = {
    **dict.fromkeys(["Box", "Discrete", "Multi", "Hybrid"], r"takes [\w -]+ actions, but"),
    "Masks": r"takes [\w -]+ actions, but|does not obey action masks",
    "Unbounded": r"needs bounded actions|takes (?!continuous)[\w -]+ actions, but",
    "Environment": "learns only from a dataset",
    "Dataset": "cannot learn from a dataset|which a dataset lacks",
    "Hindsight": "has no setting 'hindsight'. It is for",
    "Agents": "learns only from a dataset|is for one agent",
    "Export": "searches for each action",
}


def case(name, check):
    row, column = list(TABLE).index(name), list(CHECKS).index(check)
    if check in TOGETHER:
        marks = pytest.mark.every(PERIOD, turn=row)
    elif TABLE[name][CHECKS[check][0]]:
        marks = pytest.mark.every(OTHERS_PERIOD, turn=row + PERIOD * column)
    else:
        marks = ()
    return pytest.param(name, check, marks=marks)


@pytest.fixture(scope="module")
def journey_of(tmp_path_factory):
    @functools.lru_cache(1)
    def journey(name):
        actions = "Box" if TABLE[name]["Box"] else "Discrete"
        return Journey(name, actions, name in OFFLINE, tmp_path_factory.mktemp(name))

    return journey


@pytest.mark.parametrize(("name", "check"), [case(x, y) for x in TABLE for y in CHECKS])
def test_the_table_is_true(name, check, journey_of):
    column, attempt = CHECKS[check]
    if TABLE[name][column]:
        attempt(journey_of(name))
    else:
        # A sentence with the cause, and then one that says what to do.
        with pytest.raises(ft.InputError, match=rf"(?s)({REFUSALS[column]}).*\. [A-Z].{{10}}"):
            attempt(journey_of(name))


def test_the_table_has_every_algorithm_and_no_column_goes_unchecked():
    assert list(TABLE) == [*algos.CLASSES, "munchausen"]
    assert set(OFFLINE) <= set(TABLE)
    assert set(HEADER[1:]) == {column for column, _ in CHECKS.values()}
