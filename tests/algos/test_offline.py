"""The offline algorithms, through the engine, on logs whose best policy is known."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from toys import box, train

import fulltilt as ft

QUICK = {"hidden": (32, 32), "batch_size": 64, "learning_rate": 2e-3}
VALUES = {**QUICK, "tau": 0.05, "gamma": 0.9}
BOLD_ACTOR = {"actor_learning_rate": 1e-3}
MODEL = {"model_hidden": (32, 32), "members": 3}


class Corridor(gym.Env):
    """Six steps along a line, and a reward for the place reached in the last of them alone."""

    observation_space = box(2)

    def __init__(self, discrete):
        self.discrete = discrete
        self.action_space = spaces.Discrete(3, start=-1) if discrete else box(1, -1, 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.float32([self.np_random.uniform(-3, 3), 0])
        return self.state, {}

    def step(self, action):
        self.state = self.state + np.float32([np.sum(action), 1])
        over = self.state[1] == 6
        return self.state, -abs(self.state[0]) * over, over, False, {}


@pytest.fixture(scope="module")
def random_logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    return [ft.collect("random", Corridor(d), steps=4800, out=folder / str(d)) for d in (0, 1)]


@pytest.mark.parametrize(
    ("algo", "discrete"),
    [
        (ft.TD3BC(**VALUES), False),
        (ft.ReBRAC(**VALUES), False),
        (ft.IQL(**VALUES), False),
        (ft.AWAC(**VALUES), False),
        (ft.CQL(**VALUES), False),
        (ft.CalQL(**VALUES), False),
        (ft.CQL(**VALUES), True),
        (ft.BCQ(**VALUES), True),
        (ft.IQL(**VALUES), True),
        (ft.CQL(**VALUES, quantiles=4, conservative_weight=2), True),
        (ft.TD3BC(**VALUES, quantiles=4), False),
        (ft.BCQ(**VALUES, autoencoder_hidden=(32, 32), perturbation=0.5), False),
        (ft.BEAR(**VALUES, autoencoder_hidden=(32, 32), **BOLD_ACTOR, mmd_limit=0.3), False),
        (ft.CRR(**VALUES, weighting="binary"), False),
        (ft.PLAS(**VALUES, autoencoder_hidden=(32, 32), **BOLD_ACTOR), False),
        (ft.PRDC(**VALUES), False),
        (ft.MOPO(**VALUES, **MODEL), False),
        (ft.MOPO(**VALUES, **MODEL), True),
        (ft.COMBO(**VALUES, **MODEL), False),
        (ft.COMBO(**VALUES, **MODEL), True),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.every(12)
def test_each_value_based_learner_beats_a_log_of_random_actions(algo, discrete, random_logs):
    data = random_logs[discrete]
    assert data.episode_returns.mean() < -1.7
    assert ft.evaluate(train(algo, data, 2000), Corridor(discrete), episodes=50).mean > -0.7


def test_cloning_does_not(random_logs):
    run = train(ft.BC(**QUICK), random_logs[0], 1000)
    assert ft.evaluate(run, Corridor(False), episodes=50).mean < -1.2


def one_step_log(observations, actions, rewards=None):
    ones = np.ones(len(actions))
    return ft.Dataset.from_arrays(
        observations=observations,
        actions=actions,
        rewards=ones if rewards is None else rewards,
        terminations=ones,
    )


def test_cloning_gives_the_logged_shares_of_each_combination():
    actions = np.repeat([[0, 2], [1, 0]], [900, 100], axis=0)
    run = train(ft.BC(**QUICK), one_step_log(np.ones((1000, 1)), actions), 500)
    assert run.policy([1]).tolist() == [0, 2]
    expected = np.array([[0, 0, 0.9], [0.1, 0, 0]])
    assert run.action_probabilities([1]) == pytest.approx(expected, abs=0.03)


@pytest.mark.every(2)
def test_q_values_are_in_the_rewards_own_units():
    actions = np.tile([[0, 0], [0, 1], [1, 0], [1, 1]], (50, 1))
    data = one_step_log(np.ones((200, 1)), actions, actions @ [1000, -500])
    run = train(ft.BCQ(**VALUES), data, 800)
    assert run.q_values([1]) == pytest.approx(np.array([[0, -500], [1000, 500]]), abs=25)
    assert run.q_values([[1]], [[0, 1]]) == pytest.approx([-500], abs=25)
    assert run.policy([1]).tolist() == [1, 0]

    actions = np.linspace(10, 20, 200)[:, None]
    run = train(ft.IQL(**VALUES), one_step_log(np.ones((200, 1)), actions, 100 * actions), 800)
    assert run.q_values([[1], [1]], [[12], [18]]) == pytest.approx([1200, 1800], abs=25)


@pytest.mark.every(2)
def test_bcq_rules_out_an_action_that_the_log_seldom_takes():
    actions = np.repeat([0, 1], [900, 100])
    data = one_step_log(np.ones((1000, 1)), actions, actions)
    chosen = [train(ft.BCQ(**VALUES, threshold=x), data, 400).policy([1]) for x in (0.3, 0)]
    assert chosen == [0, 1]


def test_a_history_shows_what_one_observation_cannot():
    seen = np.random.default_rng(0).uniform(-1, 1, (2000, 1))
    data = ft.Dataset.from_arrays(
        observations=seen,
        actions=np.roll(seen, 2),
        rewards=np.ones(2000),
        terminations=np.zeros(2000),
    )
    run = train(ft.BC(**QUICK, history=3), data, 800)
    actor = run.actor()
    actions = [actor.step([x])[0] for x in (0.5, -0.5, 0.1, 0.7)]
    assert actions == pytest.approx([0.5, 0.5, 0.5, -0.5], abs=0.1)
    assert run.policy([[-0.5], [0.1], [0.7]]) == pytest.approx(actions[-1], abs=1e-5)


@pytest.mark.parametrize("shape", [(12, 12, 1), (2, 36, 36)])
@pytest.mark.learns
@pytest.mark.every(2)
def test_images_are_convolved(shape):
    rng, sides = np.random.default_rng(0), np.arange(200) % 2
    images = rng.integers(100, size=(200, *shape), dtype=np.uint8)
    images[sides == 1, :, :5] += 150
    run = train(ft.BC(hidden=(16,), batch_size=16), one_step_log(images[:160], sides[:160]), 100)
    assert (run.policy(images[160:]) == sides[160:]).all()
    assert any("torso" in name for name in run.policy.arrays)


@pytest.mark.parametrize("discrete", [False, True])
@pytest.mark.learns
@pytest.mark.every(6)
def test_the_decision_transformer_earns_the_return_that_it_is_asked_for(discrete):
    class Paid(Corridor):
        def step(self, action):
            self.state = self.state * np.float32([0, 1]) + np.float32([0, 1])
            return self.state, float(np.sum(action)), self.state[1] == 4, False, {}

    data = ft.collect("random", Paid(discrete), steps=2000, out="log")
    size = {"context": 3, "width": 32, "layers": 1, "dropout": 0, "learning_rate": 3e-3}
    train(ft.DT(**size), data, 700, out="run")
    for target in (-2, 1):
        run = ft.load("run", algo=ft.DT(**size, target_return=target))
        assert ft.evaluate(run, Paid(discrete)).mean == pytest.approx(target, abs=0.3)
