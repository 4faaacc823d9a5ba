import gymnasium as gym
import jax
import numpy as np
import pytest

from fulltilt.envs.classic_control import port_of
from fulltilt.envs.environment import Environment

# Controllers that pump energy in, so that goals, walls and speed limits are all reached.
PUMPS = {
    "CartPole-v1": lambda observation: int(observation[2] + observation[3] + 0.04 > 0),
    "Pendulum-v1": lambda observation: np.float32([3 * np.sign(observation[2])]),
    "Acrobot-v1": lambda observation: 2 * int(observation[5] > 0),
    "MountainCar-v0": lambda observation: 2 * int(observation[1] > 0),
    "MountainCarContinuous-v0": lambda observation: np.float32([1.5 * np.sign(observation[1])]),
}


@pytest.mark.parametrize("env_id", PUMPS)
def test_each_step_matches_gymnasium(env_id):
    env = gym.make(env_id)
    port = port_of(env.spec, env.observation_space, env.action_space)
    assert port.max_episode_steps == env.spec.max_episode_steps
    step, key, terminations = jax.jit(port.step), jax.random.key(0), 0
    env.action_space.seed(0)
    for episode in range(8):
        observation, over = env.reset(seed=episode)[0], False
        while not over:
            action = PUMPS[env_id](observation) if episode % 2 else env.action_space.sample()
            state, port_observation, port_reward, port_terminated = step(
                np.float32(env.unwrapped.state), action, key
            )
            observation, reward, terminated, truncated, _ = env.step(action)
            np.testing.assert_allclose(port_observation, observation, rtol=2e-5, atol=2e-5)
            np.testing.assert_allclose(state, np.float32(env.unwrapped.state), rtol=2e-5, atol=2e-5)
            assert port_reward == pytest.approx(reward, abs=1e-4)
            assert port_terminated == terminated
            terminations, over = terminations + terminated, terminated or truncated
    assert (terminations > 0) == (env_id != "Pendulum-v1")


@pytest.mark.parametrize("env_id", PUMPS)
def test_first_states_are_spread_as_in_gymnasium(env_id):
    env, real = gym.make(env_id), []
    for seed in range(2000):
        env.reset(seed=seed)
        real.append(env.unwrapped.state)
    states, _ = jax.vmap(port_of(env.spec, env.observation_space, env.action_space).reset)(
        jax.random.split(jax.random.key(0), 2000)
    )
    levels = [0, 0.25, 0.5, 0.75, 1]
    gap = np.abs(np.quantile(states, levels, axis=0) - np.quantile(real, levels, axis=0))
    assert (gap <= 0.05 * np.ptp(real, axis=0)).all()


def test_only_an_unchanged_id_is_swapped():
    gym.register("LowGravity-v0", gym.spec("Pendulum-v1").entry_point, kwargs={"g": 2.0})
    assert Environment("Pendulum-v1").compiled(use_port=True) is not None
    assert Environment("Pendulum-v1").compiled(use_port=False) is None
    for source in ("LowGravity-v0", gym.make("Pendulum-v1"), lambda: gym.make("Pendulum-v1")):
        assert Environment(source).compiled(use_port=True) is None
