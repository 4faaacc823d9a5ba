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

# Each check, with its column. Every run of the tests has the first four, and a sample of the rest.
CHECKS = {
    "resume": ("Resume", Journey.resume),
    "evaluate": ("Evaluate", Journey.evaluate),
    "export": ("Export", Journey.export),
    "records": ("Doctor", Journey.doctor_on_its_folder),
    "doctor": ("Doctor", Journey.doctor),
    "seeds": ("Seeds", Journey.seeds),
    "devices": ("Two devices", Journey.two_devices),
    "environment": ("Environment", functools.partial(Journey.learn_from, offline=False)),
    "dataset": ("Dataset", functools.partial(Journey.learn_from, offline=True)),
    **{k.lower(): (k, functools.partial(Journey.learn_from, space=x)) for k, x in ACTIONS.items()},
}
ALWAYS = list(CHECKS)[:4]
# These are slow to compile, and share their loop with one that is always checked.
SAMPLED = ("cadm", "tmcl", "calql", "ipg")


def case(name, check):
    dear = (check not in ALWAYS or name in SAMPLED) and TABLE[name][CHECKS[check][0]]
    return pytest.param(name, check, marks=[pytest.mark.every(19)] * dear)


@pytest.fixture(scope="module")
def journey_of(tmp_path_factory):
    @functools.lru_cache(1)
    def journey(name):
        actions = "Box" if TABLE[name]["Box"] else "Discrete"
        return Journey(name, actions, tmp_path_factory.mktemp(name))

    return journey


@pytest.mark.parametrize(("name", "check"), [case(x, y) for x in TABLE for y in CHECKS])
def test_the_table_is_true(name, check, journey_of):
    column, attempt = CHECKS[check]
    if TABLE[name][column]:
        attempt(journey_of(name))
    else:
        # One sentence for the cause, and one for what to do.
        with pytest.raises(ft.InputError, match=r"(?s).{20}\. [A-Z].{10}"):
            attempt(journey_of(name))


def test_the_table_has_every_algorithm_and_no_column_goes_unchecked():
    assert list(TABLE) == [*algos.CLASSES, "munchausen"]
    assert set(HEADER[1:]) == {column for column, _ in CHECKS.values()}
