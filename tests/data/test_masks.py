"""Action masks and nested actions in datasets. Nothing here compiles."""

import json
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import fulltilt as ft
from fulltilt.cli import main
from fulltilt.core.actions import ActionSpec
from fulltilt.data import infos, masks
from fulltilt.data.io.formats.minari_writer import MinariWriter

# Two episodes of two steps. The last of the three actions is never taken.
MASKS = [[1, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]]
# The last step of an episode has no next mask of its own, and must not take the next episode's.
NEXT_MASKS = [MASKS[1], MASKS[1], MASKS[3], MASKS[3]]
LOG = {
    "observations": np.float32([[0.5], [1.5], [2.5], [3.5]]),
    "actions": np.array([0, 1, 1, 0]),
    "rewards": np.ones(4),
    "terminations": np.array([0, 1, 0, 1]),
}
HYBRID = spaces.Dict(
    amount=spaces.Box(0, 10, (2,)), gear=spaces.Discrete(3, start=1), lights=spaces.MultiBinary(2)
)
NESTED_ACTIONS = {
    "amount": np.float32([[0, 1], [2, 3], [4, 5], [6, 7]]),
    "gear": np.array([1, 2, 3, 1]),
    "lights": np.int8([[0, 1], [1, 1], [0, 0], [1, 0]]),
}


def from_arrays(**changes):
    return ft.Dataset.from_arrays(**LOG | changes)


def table(**columns):
    flat = {"obs_0": LOG["observations"][:, 0], "action": LOG["actions"], "reward": LOG["rewards"]}
    return pd.DataFrame(flat | {"terminated": LOG["terminations"]} | columns)


def csv(**columns):
    table(**columns).to_csv("log.csv", index=False)
    return ft.Dataset.load("log.csv")


def parquet():
    table(action_mask=np.array(MASKS, bool).tolist()).to_parquet("log.parquet")
    return ft.Dataset.load("log.parquet")


def json_lines():
    rows = table(info=[{"action_mask": mask} for mask in MASKS]).to_dict("records")
    Path("log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return ft.Dataset.load("log.jsonl")


def npz(**arrays):
    np.savez("log.npz", **LOG | arrays)
    return ft.Dataset.load("log.npz")


def hdf5(name):
    with h5py.File("log.h5", "w") as file:
        file.update({k.replace("terminations", "terminals"): x for k, x in LOG.items()})
        file[name] = np.array(MASKS, bool)
    return ft.Dataset.load("log.h5")


def minari(actions, space, mask):
    writer = MinariWriter(Path("log"), spaces.Box(0, 9, (1,)), space)
    writer.add(
        0,
        observations=np.float32([[0], [1], [2], [3], [4]]),
        actions=actions,
        log_probabilities=None,
        infos={} if mask is None else {"action_mask": np.array(mask)},
        rewards=np.ones(4),
        terminations=np.zeros(4, bool),
        truncations=np.arange(4) == 3,
    )
    writer.finish("log", "test", None)
    writer.close()
    return ft.Dataset.load("log")


SOURCES = {
    "infos": lambda: from_arrays(infos={"action_mask": np.array(MASKS, bool)}),
    "observation": lambda: from_arrays(
        observations={"x": LOG["observations"], "action_mask": np.int8(MASKS)}
    ),
    "list cell": lambda: csv(action_mask=[str(np.array(mask, bool)) for mask in MASKS]),
    "columns": lambda: csv(**{f"Action Mask {i}": np.array(MASKS)[:, i] for i in (2, 0, 1)}),
    "parquet": parquet,
    "json": json_lines,
    "npz": lambda: npz(action_masks=MASKS),
    "npz infos": lambda: npz(**{"infos/action_mask": MASKS}),
    "hdf5 infos": lambda: hdf5("infos/action_mask"),
    "hdf5": lambda: hdf5("action_mask"),
}


@pytest.mark.parametrize("source", SOURCES)
def test_masks_are_found_with_no_flag_and_tell_the_number_of_actions(source):
    data = SOURCES[source]()
    assert (data.has_action_masks, data.warnings, data.action_spec.counts) == (True, (), (3,))
    assert [x.tolist() for x in data._masks] == [MASKS, NEXT_MASKS]
    assert data.observation_spec.size == (4 if source == "observation" else 1)
    assert sorted(part._masks.before.tolist() for part in data.split(0.5)) == [MASKS[:2], MASKS[2:]]


def test_a_final_observation_gives_the_last_next_mask_which_may_be_empty(monkeypatch):
    # Masks are read even where no other info is.
    monkeypatch.setattr(infos, "MAX_FILE_KEYS", 0)
    data = minari(LOG["actions"], spaces.Discrete(3), [*MASKS, [0, 1, 0]])
    assert data._masks.after.tolist() == [*MASKS[1:], [0, 1, 0]]
    data = npz(
        observations=np.arange(6.0)[:, None],
        action_mask=[*MASKS[:2], [0, 0, 1], *MASKS[2:], [0, 0, 0]],
    )
    assert data._masks.after.tolist() == [MASKS[1], [0, 0, 1], MASKS[3], [1, 1, 1]]
    after = ["[0, 1, 1]", "[0, 0, 1]", "[1, 0, 0]", ""]
    data = csv(action_mask=list(map(str, MASKS)), next_action_mask=after)
    assert data._masks.after.tolist() == [MASKS[1], [0, 0, 1], MASKS[3], [1, 1, 1]]
    assert data.warnings == ()


def test_masks_of_text_actions_are_matched_by_name():
    columns = {"action_mask_wait": [1, 0, 1, 1], "action_mask_buy": [0, 1, 1, 0]}
    actions = ["wait", "buy", "buy", "wait"]
    assert csv(action=actions, **columns)._masks.before.tolist() == [[0, 1], [1, 0], [1, 1], [0, 1]]
    with pytest.raises(ft.InputError, match="such as action_mask_buy"):
        csv(action=actions, action_mask=["[1, 1]"] * 4)._require_usable_masks()


def test_a_forbidden_action_is_reported_with_its_row_and_counts_as_allowed():
    wrong = [MASKS[0], MASKS[1], [1, 0, 1], MASKS[3]]
    data = from_arrays(infos={"action_mask": wrong})
    assert "at row 2 (counting from 0) is forbidden by its own mask" in data.warnings[0]
    assert "at row 4 is forbidden" in csv(action_mask=list(map(str, wrong))).warnings[0]
    stacked = minari(LOG["actions"], spaces.Discrete(3), [*wrong, MASKS[0]])
    assert "at episode 0, step 2 (counting from 0) is forbidden" in stacked.warnings[0]
    widened = masks.allowing(data._masks.before, data.actions, data.action_spec)
    assert widened.tolist() == [MASKS[0], MASKS[1], [1, 1, 1], MASKS[3]]


def test_masks_that_belong_to_the_next_observation_are_recognised():
    actions = np.arange(20) % 2
    data = ft.Dataset.from_arrays(
        observations=np.ones((20, 1)),
        actions=actions,
        rewards=np.ones(20),
        terminations=np.arange(20) == 19,
        infos={"action_mask": np.eye(2)[1 - actions]},
    )
    assert "move the masks down one row" in data.warnings[0]


@pytest.mark.parametrize(
    ("mask", "fault"),
    [
        ([MASKS[0], [0, 0, 0], *MASKS[2:]], r"mask at row 1 \(counting from 0\) allows no action"),
        ([*MASKS[:3], [2, 0, 0]], r"mask at row 3 .* neither 0 nor 1"),
        ([[1]] * 4, "each has 1 flag, and discrete actions with 2 choices need 2"),
    ],
)
def test_a_log_with_unusable_masks_loads_with_a_warning_and_is_refused_for_training(mask, fault):
    data = from_arrays(infos={"action_mask": mask})
    assert len(data.warnings) == 1
    with pytest.raises(ft.InputError, match=f"{fault}.*--no-action-masks"):
        data._require_usable_masks()


def test_continuous_actions_have_no_masks():
    data = from_arrays(actions=LOG["actions"] / 2, infos={"action_mask": MASKS})
    assert not data.has_action_masks
    assert "the masks are not used" in data.warnings[0]


def test_masks_follow_the_actions_into_a_policys_space():
    data = SOURCES["infos"]()
    aligned = data._aligned(data.observation_spec, ActionSpec.of(spaces.Discrete(3, start=-1)))
    assert aligned._masks.before.tolist() == [[0, 1, 0], [0, 0, 1], [0, 1, 1], [0, 1, 0]]


def test_inspect_mentions_masks(capsys):
    SOURCES["columns"]()
    assert main(["inspect", "log.csv"]) == 0
    assert "Action masks They allow 58% of the choices" in capsys.readouterr().out


@pytest.mark.parametrize(
    "source",
    [
        lambda: from_arrays(actions=NESTED_ACTIONS, action_space=HYBRID),
        lambda: from_arrays(actions=NESTED_ACTIONS),
        lambda: minari(NESTED_ACTIONS, HYBRID, None),
    ],
)
def test_a_dataset_holds_a_dict_of_actions(source):
    data = source()
    assert data.actions[1].tolist() == [2, 1, 1, 2, 3]
    np.testing.assert_equal(data.action_spec.nested(data.actions), NESTED_ACTIONS)
    found = ft.inspect(data)
    assert found.action_kind == "hybrid"
    assert "action['amount']: continuous" in found.action


def test_a_tuple_of_actions_is_told_from_a_tuple_of_rows():
    assert from_arrays(actions=(0, 1, 1, 0)).action_spec.parts == ()
    data = from_arrays(actions=(NESTED_ACTIONS["amount"], NESTED_ACTIONS["gear"]))
    np.testing.assert_equal(data.action_spec.nested(data.actions[3]), ([6, 7], 1))
    with pytest.raises(ft.InputError, match=r"actions\['gear'\] holds 0 in row 0"):
        from_arrays(actions=NESTED_ACTIONS | {"gear": [0, 1, 1, 1]}, action_space=HYBRID)
    with pytest.raises(ft.InputError, match=r"actions\['gear'\] is missing"):
        from_arrays(actions={"amount": NESTED_ACTIONS["amount"]}, action_space=HYBRID)
