"""Action masks and nested actions after training: the policy, ONNX, collect and fine-tuning."""

import dataclasses
import warnings

import gymnasium as gym
import jax
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from toys import box, small, train

import fulltilt as ft
from fulltilt.core.actions import ActionSpec
from fulltilt.core.algorithm import Task
from fulltilt.core.spaces import ObservationSpec
from fulltilt.deploy import given_masks
from fulltilt.deploy.policy import CRITIC, Policy
from fulltilt.system import trees

FOUR, GRID = spaces.Discrete(4, start=1), spaces.MultiDiscrete([2, 3])
HYBRID = spaces.Dict(amount=box(2, 0, 10), gear=FOUR, lights=spaces.MultiBinary(2))
ROWS = np.random.default_rng(0).normal(size=(50, 2)).astype(np.float32)


def untrained(algo, action_space, observation_space=None, masked=True):
    """A run with its first weights, which prefer actions at random."""
    observations = ObservationSpec.of(observation_space or box(2))
    task = Task(observations, ActionSpec.of(action_space), 1, masked=masked)
    state = jax.jit(lambda: algo.init(jax.random.key(0), task))()
    arrays = trees.to_arrays(algo.policy(state), "") | trees.to_arrays(algo.critic(state), CRITIC)
    run = object.__new__(ft.Run)
    run.policy, run._decline = Policy(algo, task, arrays), lambda: None
    run._config = type("Config", (), {"task": task})
    return run


def random_masks(spec, count, random):
    """Each value has a random half of its choices, and always at least one."""
    return np.hstack(
        [
            (random.random((count, n)) < 0.4)
            | (np.arange(n) == random.integers(n, size=(count, 1)))
            for n in spec.counts
        ]
    )


def masks_for(run):
    return random_masks(run.policy.task.actions, len(ROWS), np.random.default_rng(1))


class Menu(gym.Env):
    """Each of five steps allows other actions, and it refuses the rest."""

    observation_space = box(2)

    def __init__(self, action_space=FOUR, gives_masks=True):
        self.action_space, self.gives_masks = action_space, gives_masks
        self.actions = ActionSpec.of(action_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe()

    def step(self, action):
        assert self.action_space.contains(action), action
        indices = self.actions.from_env(np.asarray(self.actions.flattened(action)))
        assert not self.gives_masks or self.actions.allows(self.mask, indices).all()
        self.time += 1
        observation, info = self.observe()
        return observation, 1.0, False, self.time == 5, info

    def observe(self):
        self.mask = random_masks(self.actions, 1, self.np_random)
        info = {"action_mask": self.mask[0]} if self.gives_masks else {}
        return self.np_random.normal(size=2).astype(np.float32), info


@pytest.fixture(scope="module")
def learner():
    return untrained(small("dqn"), FOUR)


def test_the_policy_takes_the_best_allowed_action(learner):
    allowed = masks_for(learner)
    every_value = learner.q_values(ROWS, mask=np.ones_like(allowed))
    values = np.where(allowed, every_value, -np.inf)
    best = 1 + values.argmax(1)
    assert (best != 1 + every_value.argmax(1)).any()
    np.testing.assert_array_equal(learner.q_values(ROWS, mask=allowed), values)
    np.testing.assert_array_equal(learner.q_values(ROWS, best, mask=allowed), values.max(1))
    np.testing.assert_array_equal(learner.policy(ROWS, mask=allowed.tolist()), best)
    np.testing.assert_array_equal(learner.policy(ROWS, info={"action_mask": allowed}), best)
    np.testing.assert_array_equal(learner.actor().step(ROWS, mask=allowed), best)
    assert learner.policy(ROWS[0], mask=allowed[0].astype(np.int8)) == best[0]
    probabilities = learner.action_probabilities(ROWS, mask=allowed)
    np.testing.assert_array_equal(probabilities > 0, allowed)
    np.testing.assert_allclose(probabilities.sum(1), 1)


def test_a_masked_policy_that_is_given_no_mask_warns_once(learner):
    policy = learner.policy.with_arrays(learner.policy.arrays)
    with pytest.warns(UserWarning, match="was given none"):
        actions = policy(ROWS)
    with warnings.catch_warnings(action="error"):
        assert (policy(ROWS) == actions).all()
    assert (policy(ROWS, mask=np.ones((50, 4))) == actions).all()


def test_a_policy_that_learned_without_masks_obeys_only_one_handed_to_it(learner, monkeypatch):
    policy, allowed = learner.policy.with_masks(False), masks_for(learner)
    assert (policy(ROWS, mask=allowed) == learner.policy(ROWS, mask=allowed)).all()
    assert (policy(ROWS, info={"action_mask": allowed}) == policy(ROWS)).all()
    monkeypatch.setattr(ft.DQN, "supports_action_masks", False)
    with pytest.raises(ft.InputError, match="DQN does not obey action masks"):
        policy(ROWS, mask=allowed)


@pytest.mark.parametrize(
    ("space", "rows", "mask"),
    [
        (GRID, 1, ([0, 1], [1, 0, 1])),
        (GRID, 1, [[False, True, True, False, True]]),
        (GRID, 2, (np.array([[0, 1]] * 2), np.array([[1, 0, 1]] * 2))),
        (GRID, 2, [([0, 1], [1, 0, 1])] * 2),
        (spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(3)), 1, {"b": [1, 0, 1], "a": [0, 1]}),
        (spaces.Tuple([box(1), GRID]), 2, (None, np.array([[0, 1, 1, 0, 1]] * 2))),
    ],
)
def test_the_usual_forms_of_a_mask(space, rows, mask):
    assert (
        given_masks.checked(ActionSpec.of(space), mask, rows).tolist() == [[0, 1, 1, 0, 1]] * rows
    )


@pytest.mark.parametrize(
    ("rows", "mask", "problem"),
    [
        (1, [1, 1, 0, 0, 0], "allows nothing for one of the action's values"),
        (2, [[1] * 5, [0] * 5], "in row 1 allows nothing"),
        (1, [1, 1, 1], "it has 3 flags"),
        (2, np.ones(5), "it has 5 rows. Give one for each of the 2"),
        (2, np.full((2, 5), 0.5), "other than 0 and 1"),
        (2, "all", "cannot read"),
    ],
)
def test_an_empty_or_misshapen_mask_is_refused(rows, mask, problem):
    with pytest.raises(ft.InputError, match=problem):
        given_masks.checked(ActionSpec.of(GRID), mask, rows)


def exported(run):
    ft.export(run, "policy.onnx")
    return onnxruntime.InferenceSession("policy.onnx")


@pytest.mark.parametrize(
    ("algo", "action_space"),
    [
        *[(small(name), FOUR) for name in ("dqn", "rainbow", "sac", "cql", "trpo")],
        *[(small(name), GRID) for name in ("ppo", "bc", "bcq", "vpg", "ipg")],
        *[(small(name, memory="none"), FOUR) for name in ("r2d2", "vtrace", "vmpo")],
        (small("ppo"), spaces.MultiBinary([2, 2])),
        (small("ppo"), HYBRID),
        (small("bc"), spaces.Tuple([box(1, -1, 1), GRID])),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.every(5)
@pytest.mark.fault("export")
def test_the_onnx_model_never_gives_a_forbidden_action(algo, action_space):
    run = untrained(algo, action_space)
    spec, allowed, session = run.policy.task.actions, masks_for(run), exported(run)
    outputs = session.run(None, {"observation": ROWS, "action_mask": allowed})
    actions = run.policy(ROWS, mask=allowed)
    assert action_space.contains(run.policy(ROWS[0], mask=allowed[0]))
    assert spec.allows(allowed, spec.from_env(spec.flattened(actions))).all()
    expected = {".".join(["action", *map(str, x.path)]): x.of(actions) for x in spec.parts}
    for declared, output in zip(session.get_outputs(), outputs, strict=True):
        wanted = (expected or {"action": actions})[declared.name]
        assert output.shape == wanted.shape
        np.testing.assert_allclose(output, wanted, atol=1e-4)
    allowed[7, : spec.counts[0]] = False
    with pytest.raises(Exception, match="the action mask allows nothing"):
        session.run(None, {"observation": ROWS, "action_mask": allowed})


@pytest.mark.parametrize("history", [1, 2])
@pytest.mark.every(2)
def test_a_mask_in_the_observation_is_found_and_is_one_input(history):
    space = spaces.Dict(x=box(2), action_mask=spaces.MultiBinary(4), mission=spaces.Text(9))
    run = untrained(small("dqn", history=history), FOUR, space)
    latest = masks_for(run)
    rows, allowed = (np.stack([x[::-1], x], 1) if history > 1 else x for x in (ROWS, latest))
    actions = run.policy({"x": rows, "action_mask": allowed, "mission": ["go"] * 50})
    assert latest[np.arange(50), actions - 1].all()
    (outputs,) = exported(run).run(None, {"observation.x": rows, "action_mask": allowed})
    np.testing.assert_array_equal(outputs, actions)


def test_random_play_is_uniform_over_what_is_allowed():
    data = ft.collect("random", Menu(GRID), steps=600, out="log")
    first, second = np.split(data.infos["action_mask"], [2], axis=1)
    np.testing.assert_allclose(np.exp(-data.log_probabilities), first.sum(1) * second.sum(1), 1e-5)
    free = data.actions[second.all(1), 1]
    assert np.bincount(free) / len(free) == pytest.approx([1 / 3] * 3, abs=0.12)
    assert (data.has_action_masks, data.warnings) == (True, ())


@pytest.mark.every(3)
def test_collect_and_the_replay_buffer_keep_the_masks():
    run = train(small("dqn"), Menu, 40)
    replayed = run.dataset()
    assert (replayed.has_action_masks, replayed.warnings) == (True, ())
    data = ft.collect(run, steps=100, epsilon=0.5, sample=True, out="log")
    allowed, rows = data.infos["action_mask"], np.arange(100)
    sampled = run.action_probabilities(data.observations, mask=allowed)[rows, data.actions - 1]
    np.testing.assert_allclose(
        np.exp(data.log_probabilities), 0.5 * sampled + 0.5 / allowed.sum(1), rtol=1e-4
    )


@pytest.mark.every(3)
def test_a_dict_of_actions_is_collected_cloned_and_collected_again():
    data = ft.collect("random", Menu(HYBRID), steps=50, out="random")
    assert (data.action_spec.space(), data.warnings) == (HYBRID, ())
    run = train(small("bc"), data, 2, validation=0.2, eval_every=2)
    again = ft.collect(run, Menu(HYBRID), steps=50, epsilon=0.3, noise=0.5, out="cloned")
    assert (again.has_action_masks, again.warnings) == (True, ())
    with pytest.raises(ft.InputError, match="both discrete and continuous"):
        ft.estimate(run, data)


@pytest.mark.every(4)
def test_streaming_gives_the_same_masked_batches():
    data = ft.collect("random", Menu(), steps=50, out="log")
    resident, streamed, unmasked = (
        train(small("cql"), source, 5, stream=stream).q_values(ROWS, mask=np.ones((50, 4)))
        for source, stream in [
            (data, False),
            (data, True),
            (dataclasses.replace(data, _masks=None), False),
        ]
    )
    np.testing.assert_allclose(streamed, resident, atol=1e-6)
    assert not np.allclose(unmasked, resident, atol=1e-6)


@pytest.mark.parametrize(
    ("in_log", "in_env", "warning"),
    [(True, True, ""), (False, True, "every action counts"), (True, False, "may now take them")],
)
@pytest.mark.every(6)
def test_fine_tuning_with_masks_on_either_side(in_log, in_env, warning, capsys):
    data = ft.collect("random", Menu(gives_masks=in_log), steps=50, out="log")
    offline = train(small("dqn"), data, 2)
    tuned = train(small("dqn"), lambda: Menu(gives_masks=in_env), 40, start_from=offline)
    said = capsys.readouterr().err
    assert (tuned.policy.task.masked, warning in said, bool(said)) == (in_env, True, bool(warning))
