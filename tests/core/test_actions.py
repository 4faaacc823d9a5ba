"""Dict, Tuple and MultiBinary actions, and action masks."""

import dataclasses
import json

import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import fulltilt as ft
from fulltilt.core.actions import ActionSpec

MIXED = spaces.Dict(
    amount=spaces.Box(0, 10, (2,)),
    item=spaces.Discrete(3, start=1),
    extras=spaces.Tuple([spaces.Box(-4, 4, (), np.float64), spaces.MultiBinary(2)]),
)
SPACES = {
    "hybrid": MIXED,
    "multi-discrete": spaces.Tuple([spaces.Discrete(2), spaces.MultiDiscrete([[2, 3]])]),
    "continuous": spaces.Dict(a=spaces.Box(0, 1, (2, 2)), b=spaces.Box(-3, 3, (1,))),
}


def test_a_hybrid_action_is_its_indices_and_then_its_continuous_values():
    spec = ActionSpec.of(MIXED)
    assert (spec.counts, spec.size, spec.width, spec.mask_size) == ((2, 2, 3), 6, 10, 7)
    action = spec.nested(spec.to_env(np.array([[1, 0, 2, -1, 0.5, 7]], np.float32))[0])
    assert action["item"] == 3 and action["amount"].tolist() == [0, 7.5]
    assert action["extras"][0] == 4 and action["extras"][1].tolist() == [1, 0]
    assert action in MIXED


@pytest.mark.parametrize("kind", SPACES)
def test_nested_actions_survive_the_round_trip_and_json(kind):
    space, spec = SPACES[kind], ActionSpec.of(SPACES[kind])
    assert spec.kind == kind
    assert ActionSpec.from_json(json.loads(json.dumps(dataclasses.asdict(spec)))) == spec
    assert ActionSpec.of(spec.space()) == spec
    space.seed(0)
    for _ in range(10):
        flat = spec.flattened(space.sample())
        again = spec.to_env(spec.from_env(flat))[0]
        np.testing.assert_allclose(again, flat, atol=1e-6)
        assert spec.nested(again) in space


@pytest.mark.parametrize(
    "space",
    [spaces.MultiBinary(3), spaces.MultiBinary((2, 2)), spaces.Box(-2, 5, (3,), np.int32)],
    ids=str,
)
def test_flags_and_whole_numbers_are_multi_discrete(space):
    spec = ActionSpec.of(space)
    highest = spec.to_env(np.array([spec.counts], np.int32) - 1)[0]
    assert spec.kind == "multi-discrete" and highest in space and highest + 1 not in space


@pytest.mark.parametrize(
    "space",
    [spaces.Text(3), spaces.Dict(), spaces.Box(0, np.inf, (1,), int), spaces.Dict({0: MIXED})],
    ids=["text", "empty", "unbounded whole numbers", "numbered keys"],
)
def test_other_action_spaces_are_refused(space):
    with pytest.raises(ft.InputError, match="The action space"):
        ActionSpec.of(space)


@pytest.mark.parametrize(
    ("space", "given", "joined"),
    [
        (spaces.Discrete(3), [True, False, True], [1, 0, 1]),
        (spaces.MultiDiscrete([2, 3]), ([0, 1], np.array([1, 1, 0])), [0, 1, 1, 1, 0]),
        (spaces.MultiBinary(2), np.array([[1, 0], [1, 1]]), [1, 0, 1, 1]),
        (MIXED, {"item": [0, 0, 1], "extras": (None, [1, 0, 0, 1])}, [1, 0, 0, 1, 0, 0, 1]),
    ],
)
def test_a_mask_is_joined_from_any_usual_form(space, given, joined):
    assert ActionSpec.of(space).joined_mask(given).tolist() == joined


@pytest.mark.parametrize("given", [[1, 0], [0, 2, 1], [0.0, -np.inf, 0.0], {"a": 1}, None, "101"])
def test_a_wrong_mask_is_refused(given):
    with pytest.raises(ValueError, match=r"^it "):
        ActionSpec.of(spaces.Discrete(3)).joined_mask(given)


@pytest.mark.parametrize("xp", [np, jnp])
def test_masks_of_several_values(xp):
    spec, mask = ActionSpec.of(spaces.MultiDiscrete([2, 3])), xp.array([[0, 1, 1, 0, 1]] * 3)
    assert spec.choice_mask(mask)[0].tolist() == [0, 0, 0, 1, 0, 1]
    assert spec.allows(mask, xp.array([[1, 2], [0, 2], [1, 1]])).tolist() == [True, False, False]
    assert spec.allows_any(xp.array([[0, 1, 1, 0, 0], [1, 1, 0, 0, 0]])).tolist() == [True, False]
    draws = xp.array([[0.0, 0.49], [0.5, 0.5], [1.0, 1.0]])
    assert spec.random_allowed(draws, mask).tolist() == [[1, 0], [1, 2], [1, 2]]
