"""Tables with text, gaps and no column of rewards, from loading to the exported policy."""

import numpy as np
import onnxruntime
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from toys import small, train

import fulltilt as ft
from fulltilt.data.formula import Formula

NAN = np.nan
WARD = {
    "patient_id": [7, 7, 7, 9, 9],
    "step": [0, 1, 2, 0, 1],
    "level": [1.0, NAN, 5.0, NAN, 2.0],
    "ward": ["ICU", "icu. ", "general", None, "general"],
    "action": [0, 1, 0, 1, 1],
    "outcome": [None, None, "lived", None, "Died"],
}
READING = {
    "reward": "1 - 2 * (outcome == 'died')",
    "categories": ["ward"],
    "fill_missing": "previous",
}
# The level, whether it was missing, and then general and ICU. The median level is 2.
FEATURES = [[1, 0, 0, 1], [1, 1, 0, 1], [5, 0, 1, 0], [2, 1, 0, 0], [2, 0, 1, 0]]


def saved(frame, name):
    {"csv": frame.to_csv, "parquet": frame.to_parquet, "xlsx": frame.to_excel}[name](
        f"log.{name}", index=False
    )
    return f"log.{name}"


FORMS = {
    "dict": lambda frame: WARD,
    "pandas": lambda frame: frame,
    "indexed": lambda frame: frame.astype({"ward": "category"}).set_index(["patient_id", "step"]),
    "shuffled": lambda frame: frame.iloc[[2, 4, 0, 3, 1]],
    "polars": lambda frame: pl.DataFrame(WARD),
    "arrow": lambda frame: pa.table(WARD),
    **{name: lambda frame, name=name: saved(frame, name) for name in ("csv", "parquet", "xlsx")},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_table_gives_the_features_worked_by_hand(form):
    data = ft.Dataset.load(FORMS[form](pd.DataFrame(WARD)), **READING)
    assert data.observations.tolist() == FEATURES
    assert data.rewards.tolist() == [0, 0, 1, 0, -1]
    assert data.terminations.tolist() == [False, False, True, False, True]
    assert data.observation_spec.feature_names[1:] == [
        "level is missing",
        "ward=general",
        "ward=ICU",
    ]


@pytest.mark.parametrize(("rule", "value"), [("median", 2), ("mean", 8 / 3), ("zero", 0)])
def test_each_rule_of_filling(rule, value):
    data = ft.Dataset.load(WARD, **READING | {"fill_missing": rule})
    assert data.observations[:, 0] == pytest.approx([1, value, 5, value, 2])


@pytest.mark.parametrize(
    ("formula", "rewards"),
    [
        ("-(level - 3) ** 2", [-4, -4, -4, -1, -1]),
        ("next(level) - `level` - 0.5 * action", [0, 3.5, 0, -0.5, -0.5]),
        ("where(1 < level <= 2 and not action, 9, clip(level, 2, 4))", [2, 2, 4, 2, 2]),
        ("last(outcome != 'LIVED') + abs(min(Level, 1.5))", [1, 1, 1.5, 1.5, 2.5]),
    ],
)
def test_formulas_worked_by_hand(formula, rewards):
    reading = READING | {"reward": formula, "endings": "terminated"}
    assert ft.Dataset.load(WARD, **reading).rewards.tolist() == rewards


@pytest.mark.parametrize(
    "text",
    [
        "open('made', 'w')",
        "level.real",
        "level[0]",
        "(lambda: 1)()",
        "'a' * level",
        "level +",
        "3",
        "-" * 500 + "x",
        "abs(1, x)",
    ],
)
def test_a_formula_is_never_python(text):
    with pytest.raises(ft.InputError, match="reward"):
        Formula(text)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"reward": "levle + 1"}, "no column 'levle'"),
        ({"reward": "outcome == 'dead'"}, "never holds. Use one of: died, lived"),
        ({"reward": "log(level - 1)"}, "row 1: the reward"),
        ({"reward": "2 * ward"}, "compare text"),
        ({"fill_missing": None}, "--fill-missing previous"),
        ({"one_step": True, "order_column": "step"}, "--one-step"),
        ({"reward_column": "level"}, "both give the reward"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(changes, said):
    with pytest.raises(ft.InputError, match=said):
        ft.Dataset.load(WARD, **READING | changes)


def test_an_outcome_that_the_reward_reads_is_not_observed():
    table = WARD | {"died": [0, 0, 0, 1, 1]}
    data = ft.Dataset.load(table, **READING | {"reward": "last(1 - 2 * died)"})
    assert (data.observations.tolist(), data.rewards.tolist()) == (FEATURES, [0, 0, 1, 0, -1])


def test_an_outcome_that_gives_the_return_away_is_warned_of():
    died = np.repeat(np.arange(30) % 2, 2)
    table = {"episode": np.arange(60) // 2, "died": died, "level": np.sin(np.arange(60))}
    table |= {"action": died, "reward": np.where(np.arange(60) % 2, -died, NAN)}
    assert any("died gives away" in text for text in ft.Dataset.load(table).warnings)


def test_an_outcome_that_is_paid_on_every_row_is_warned_of():
    table = {"episode": np.arange(60) // 2, "level": np.sin(np.arange(60)), "action": np.zeros(60)}
    table |= {"won": np.repeat(np.arange(30) % 2, 2)}
    assert any(
        "--reward 'last(COLUMN)'" in x for x in ft.Dataset.load(table, reward="won").warnings
    )
    assert ft.Dataset.load(table, reward="last(won)").episode_returns.tolist() == [0, 1] * 15


def test_a_one_step_log_with_hashed_categories():
    hashes = ["81ce123cbb5bd8ce", "03a5648a76832f83", "4e5"]
    table = {"timestamp": [3, 1, 2], "user_id": [1, 1, 2], "feature_0": hashes, "click": [0, 1, 0]}
    data = ft.Dataset.load(table | {"action": [2, 0, 1]}, reward="click", one_step=True)
    assert data.observations.tolist() == [[0, 0, 1], [1, 0, 0], [0, 1, 0]]
    assert data.terminations.all()
    assert data.episode_returns.tolist() == [0, 1, 0]


def test_a_workbook_may_have_a_title_and_other_sheets():
    book = openpyxl.Workbook()
    book.active.append(["Notes on the study"])
    sheet = book.create_sheet("Stays")
    rows = ([None if x != x else x for x in row] for row in zip(*WARD.values(), strict=True))
    for row in (["Ward 3"], [], list(WARD), *rows):
        sheet.append(row)
    book.save("log.xlsx")
    assert ft.Dataset.load("log.xlsx", **READING).observations.tolist() == FEATURES
    book.copy_worksheet(sheet)
    book.save("log.xlsx")
    with pytest.raises(ft.InputError, match=r"Stays, Stays Copy\? Name it with --sheet"):
        ft.Dataset.load("log.xlsx", **READING)
    assert ft.Dataset.load("log.xlsx", sheet="stays", **READING).observations.tolist() == FEATURES


def test_other_data_takes_the_policys_categories_and_fills():
    own = ft.Dataset.load(WARD, **READING)
    other = WARD | {"level": [NAN, 7, NAN, 9, 20], "ward": ["icu", "new", "icu", "icu", "icu"]}
    data = ft.Dataset.load(other, **READING)._aligned(own.observation_spec, own.action_spec)
    assert data.observations[:3].tolist() == [[2, 1, 0, 1], [7, 0, 0, 0], [7, 1, 0, 1]]


def test_the_saved_policy_and_its_onnx_model_take_the_raw_columns():
    table = WARD | {"action": [0.1, 0.9, 0.4, 0.7, 0.2]}
    train(small("bc"), ft.Dataset.load(table, **READING), 20, out="run")
    run, rows = ft.load("run"), pd.DataFrame(WARD).to_dict("records")
    expected, actor = run.policy(np.float32(FEATURES)), run.actor()
    np.testing.assert_allclose([actor.step(row) for row in rows[:3]], expected[:3], atol=1e-6)
    with pytest.warns(UserWarning, match="actor"):
        np.testing.assert_allclose(run.policy(pd.DataFrame(WARD)[2:]), expected[2:], atol=1e-6)

    ft.export(run, "policy.onnx")
    session = onnxruntime.InferenceSession("policy.onnx")
    given = {"level": np.float32([1, NAN]), "ward": np.array(["Icu", ""], object)}
    actions, readings = session.run(None, given)
    np.testing.assert_allclose(actions, expected[[0, 3]], atol=1e-5)
    given |= {"level": np.float32([NAN, 2]), "ward": np.array(["ICU", "general"], object)}
    actions, _ = session.run(None, given | {"last_readings": readings})
    np.testing.assert_allclose(actions, expected[[1, 4]], atol=1e-5)
