"""Frames, series and records are read by the names of their columns."""

import collections

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from gymnasium import spaces

import fulltilt as ft
from fulltilt.core.actions import ActionSpec
from fulltilt.core.spaces import ObservationSpec, Part
from fulltilt.deploy import inputs

SPEC = ObservationSpec((Part((), "real", (2,)),), (("a", 1), ("b", 1)))
REVERSED = {"b": [2.0, 4.0], "extra": [9, 9], "a": [1.0, 3.0]}
FRAMES = [pd.DataFrame, pl.DataFrame, pa.table]
Row = collections.namedtuple("Row", "b a")


def read(given, spec=SPEC, history=1):
    (window,), single = inputs.observations(spec, given, history)
    return window.reshape(-1, spec.size).tolist(), single


@pytest.mark.parametrize(
    "given",
    [
        REVERSED,
        *(make(REVERSED) for make in FRAMES),
        pa.record_batch(REVERSED),
        pd.DataFrame(REVERSED, index=[7, 3]).convert_dtypes(),
        pd.DataFrame(REVERSED).to_records(),
        pd.DataFrame(REVERSED).to_dict("records"),
        pd.DataFrame(REVERSED).rename(columns=str.upper),
        [row for _, row in pd.DataFrame(REVERSED).iterrows()],
        list(pd.DataFrame(REVERSED).itertuples()),
        pl.DataFrame(REVERSED).to_struct(),
        # These have no names, so position is all that there is to go by.
        [[1, 2], [3, 4]],
        pd.DataFrame([[1, 2], [3, 4]]),
        pl.DataFrame(np.array([[1, 2], [3, 4]])),
    ],
    ids=lambda given: type(given).__name__,
)
def test_a_policy_reads_a_batch_by_name(given):
    assert read(given) == ([[1, 2], [3, 4]], False)
    assert read(given, history=2) == ([[1, 2], [3, 4]], True)


@pytest.mark.parametrize(
    "given",
    [
        Row(2, 1),
        pd.Series({"b": 2, "note": "x", "a": 1}),
        pd.DataFrame(REVERSED).to_records()[0],
        pl.Series([1, 2]),
    ],
    ids=lambda given: type(given).__name__,
)
def test_a_policy_reads_one_row_by_name(given):
    assert read(given) == ([[1, 2]], True)


@pytest.mark.parametrize("make", FRAMES)
def test_a_column_may_hold_lists(make):
    spec = ObservationSpec((Part((), "real", (3,)),), (("a", 2), ("b", 1)))
    assert read(make({"b": [3, 6], "a": [[1, 2], [4, 5]]}), spec)[0] == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (pl.DataFrame({"a": [1], "c": [2]}), "has no 'b'"),
        (pd.DataFrame([[1, 2, 3]], columns=["a", "b", "b"]), "2 columns called 'b'"),
        (pl.DataFrame({"a": [1, None], "b": [2, 3]}), "NaN"),
        (pd.DataFrame({"a": [1, pd.NA], "b": [2, 3]}), "'a' is missing"),
        (np.ma.masked_equal([1, -9999], -9999), "NaN"),
        (pl.DataFrame(REVERSED).lazy(), "collect"),
    ],
)
def test_a_policy_refuses_what_it_cannot_match(given, message):
    with pytest.raises(ft.InputError, match=message):
        read(given)


@pytest.mark.parametrize("given", [[0.2, 0.9], [300, 0], [-1, 0]])
def test_a_policy_refuses_pixels_that_a_byte_cannot_hold(given):
    spec = ObservationSpec((Part((), "pixels", (2,)),))
    assert read([255.0, 0.5], spec)[0] == [[255, 0]]
    with pytest.raises(ft.InputError, match="uint8 cannot hold"):
        read(given, spec)


@pytest.mark.parametrize("make", [dict, *FRAMES])
def test_actions_to_value_are_read_by_name(make):
    spec = ActionSpec(**vars(ActionSpec.of(spaces.MultiDiscrete([5, 5]))) | {"columns": ("a", "b")})
    assert inputs.actions(spec, make(REVERSED), 2).tolist() == [[1, 2], [3, 4]]


def dataset(**changes):
    log = {"actions": [0, 1], "rewards": [1, 2], "terminations": [0, 1]}
    return ft.Dataset.from_arrays(**log | changes)


@pytest.mark.parametrize("make", FRAMES)
@pytest.mark.parametrize("form", ["{}", "next_{}", "{}_next"])
def test_a_dataset_keeps_the_names_and_matches_the_next_observation(make, form):
    data = dataset(
        observations=make({"a": [1.0, 3.0], "b": [True, False]}),
        next_observations=make({form.format("b"): [False, True], form.format("a"): [3.0, 5.0]}),
    )
    assert data.observations.tolist() == [[1, 1], [3, 0]]
    assert data.next_observations.tolist() == [[3, 0], [5, 1]]
    assert read(make(REVERSED), data.observation_spec)[0] == [[1, 2], [3, 4]]


def test_next_observations_with_unrelated_names_go_by_position_and_mixed_ones_are_refused():
    seen = pd.DataFrame({"a": [1, 3], "b": [2, 4]})
    data = dataset(observations=seen, next_observations=seen.set_axis(["x", "y"], axis=1))
    assert data.next_observations.tolist() == [[1, 2], [3, 4]]
    with pytest.raises(ft.InputError, match="Give both the same names"):
        dataset(observations=seen, next_observations=seen.set_axis(["b", "y"], axis=1))


def test_series_whose_rows_are_in_another_order_are_not_paired_in_silence():
    frame = pd.DataFrame({"a": [1, 3], "reward": [1, 2]}, index=[5, 8])
    with pytest.raises(ft.InputError, match="same pandas index in different orders"):
        dataset(observations=frame[["a"]], rewards=frame.reward[::-1])
    frame = frame.reset_index()
    assert "different orders" in dataset(observations=frame, rewards=frame.reward[::-1]).warnings[0]
    assert dataset(observations=frame, rewards=frame.reward).warnings == ()
