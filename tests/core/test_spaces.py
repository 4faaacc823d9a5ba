import dataclasses
import json

import jax
import numpy as np
import pytest
from gymnasium import spaces

import fulltilt as ft
from fulltilt.core.actions import ActionSpec
from fulltilt.core.spaces import ObservationSpec, without_text

NESTED = spaces.Dict(
    {
        "view": spaces.Box(0, 255, (1, 2), np.uint8),
        "facts": spaces.Tuple(
            [spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]
        ),
        "speed": spaces.Box(-9, 9, (), np.float64),
    }
)


def through_json(spec):
    return type(spec).from_json(json.loads(json.dumps(dataclasses.asdict(spec), allow_nan=False)))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["numpy", "jax"])
def test_a_nested_observation_is_encoded_in_sorted_order(wrap):
    spec = through_json(ObservationSpec.of(NESTED))
    observation = {"view": [[51, 255]], "facts": (-1, [1, 2], [0, 1]), "speed": -2.5}
    parts = tuple(
        np.array([x], part.dtype)
        for x, part in zip(spec.split(observation), spec.parts, strict=True)
    )
    expected = [1, 0, 0, *[0, 1, 0, 0, 1], *[0, 1], -2.5, *[0.2, 1]]
    np.testing.assert_allclose(wrap(spec.encode)(parts), [expected], rtol=1e-6)
    assert spec.size == len(expected)
    assert spec.join(spec.split(observation)) == observation


def test_each_dimension_is_scaled_to_its_own_bounds_and_clipped():
    spec = ActionSpec.of(spaces.Box(np.array([0.0, -10]), np.array([1.0, 30]), dtype=np.float64))
    action = np.array([[-1, 1], [0, -0.5], [7, -7]], np.float32)
    np.testing.assert_array_equal(spec.to_env(action), [[0, 30], [0.5, 0], [1, -10]])
    assert spec.to_env(action).dtype == np.float64
    np.testing.assert_array_equal(spec.from_env(spec.to_env(action[:2])), action[:2])


def test_no_limit_is_invented_for_an_unbounded_action():
    spec = through_json(ActionSpec.of(spaces.Box(np.float32([-np.inf, 0]), np.inf)))
    assert not spec.bounded
    np.testing.assert_array_equal(
        spec.to_env(np.float32([[-70, -70], [70, 70]])), [[-70, 0], [70, 70]]
    )


def test_discrete_actions_keep_their_start_and_shape():
    offset = ActionSpec.of(spaces.Discrete(3, start=-1))
    assert offset.to_env(np.int32([0, 1, 2])).tolist() == [-1, 0, 1]
    grid = ActionSpec.of(spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[0, 0], [1, 1]]))
    assert grid.counts == (2, 3, 4, 5)
    assert grid.to_env(np.int32([[1, 2, 3, 4]])).tolist() == [[[1, 2], [4, 5]]]


def test_other_spaces_are_refused():
    with pytest.raises(ft.InputError, match="Sequence are not supported"):
        ObservationSpec.of(spaces.Sequence(spaces.Discrete(2)))
    with pytest.raises(ft.InputError, match="is only text"):
        ObservationSpec.of(spaces.Dict({"words": spaces.Text(5)}))
    with pytest.raises(ft.InputError, match="Text"):
        ActionSpec.of(spaces.Text(5))


def test_text_is_left_out_and_the_other_parts_keep_their_places():
    text, coin = spaces.Text(5), spaces.Discrete(2)
    space = spaces.Dict(
        after=spaces.Tuple([text, coin]), before=spaces.Tuple([coin, text]), words=text
    )
    spec = through_json(ObservationSpec.of(space))
    names = ("observation['after'][0]", "observation['before'][1]", "observation['words']")
    assert spec.left_out == names
    kept = spec.join(spec.split({"after": ("a", 1), "before": (0, "b"), "words": "c"}))
    assert kept == {"after": {1: 1}, "before": (0,)}
    assert kept in without_text(space)
    assert ObservationSpec.of(without_text(space)) == spec
