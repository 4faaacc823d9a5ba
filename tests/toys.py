"""Tiny environments and algorithms whose right answers are known."""

from dataclasses import dataclass

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import fulltilt as ft
from fulltilt import algos
from fulltilt.core import settings
from fulltilt.core.algorithm import Algorithm, Task
from fulltilt.core.plan import Plan
from fulltilt.profiling.clock import Clock
from fulltilt.runs import metrics
from fulltilt.runs.folder import RunFolder
from fulltilt.runs.options import Options
from fulltilt.samplers.rollouts import FromRollout
from fulltilt.samplers.transitions import FromReplay
from fulltilt.system import files
from fulltilt.training.setup import sources
from fulltilt.training.setup.build_loop import build_loop
from fulltilt.training.setup.resolve import ResolvedRun, configure

SMALL = {"hidden": (16,), "batch_size": 8, "learning_starts": 20, "buffer_size": 200}
SMALL_PPO = {"hidden": (16,), "rollout_length": 16, "minibatch_size": 8, "epochs": 2}
PLANNERS = ("ria", "cadm", "tmcl")


def box(size, low=-np.inf, high=np.inf):
    return spaces.Box(low, high, (size,), np.float32)


def small(name, **changes):
    """Any algorithm, at a size that compiles and runs quickly."""
    tiny_transformer = {"context": 3, "width": 8, "layers": 1}
    wanted = SMALL_PPO if name == "ppo" else SMALL | tiny_transformer
    if name == "mappo":
        wanted = SMALL_PPO | {"num_envs": 1}
    if name in ("vtrace", "vmpo", "r2d2"):
        wanted = SMALL | {"num_envs": 4, "batch_size": 4, "rollout_length": 4, "memory_size": 4}
        wanted |= {"burn_in": 2, "updates_per_step": 0.125}
    if name in ("vpg", "trpo", "qprop", "ipg", "stein"):
        wanted = SMALL | {"num_envs": 2, "rollout_length": 8, "critic_hidden": (8, 8)}
        wanted |= {"phi_hidden": (8, 8), "phi_steps": 2}
    if name == "pqn":
        wanted = SMALL_PPO | {"num_envs": 2, "rollout_length": 8}
    if name == "crossq":
        wanted = SMALL | {"critic_hidden": (16,)}
    if name in PLANNERS:
        wanted = SMALL | {"num_envs": 2, "rollout_length": 8, "encoder_hidden": (8,), "members": 2}
        wanted |= {"hidden": (8, 8), "context_size": 3, "context_steps": 2, "horizon": 3}
        wanted |= {"candidates": 8, "elites": 2, "updates_per_iteration": 3, "mediators": 4}
    if name in ("bcq", "bear", "plas", "mopo", "combo"):
        wanted = SMALL | {"autoencoder_hidden": (16,), "model_hidden": (16,), "members": 2}
        wanted |= {"action_samples": 2, "candidates": 3}
    known = {field.name for field in settings.fields(algos.named(name))}
    return algos.named(name)(**{k: v for k, v in wanted.items() if k in known} | changes)


def train(algo, source, steps, **options):
    return ft.train(algo, source, steps=steps, **{"quiet": True, "eval_every": 0, **options})


def make_loop(algo, source, pool=None, begun=True, **options):
    source = sources.open_source(source)
    task = Task(*sources.spaces_of(source), 1000, None, sources.planning_for(algo, source))
    config = configure(algo, task, source, None, 0, Options(**options), print)
    loop = build_loop(ResolvedRun(config, source), Clock(), pool)
    if begun:
        loop.begin(0)
    return loop


def actions_of(folder, observations):
    return ft.load(folder).policy(observations)


def checkpoint(path):
    return files.read_arrays(max(RunFolder(path).checkpoints.iterdir()))[0]


def untimed(path):
    rows = metrics.read(RunFolder(path).metrics)
    return [{k: v for k, v in row.items() if "second" not in k} for row in rows]


def assert_same_arrays(left, right):
    assert left.keys() == right.keys()
    assert left
    for name in left:
        assert left[name].tobytes() == right[name].tobytes(), name


class Counter(gym.Env):
    """Shows (steps so far, a number drawn at the reset), and pays 1 a step."""

    observation_space = box(2)
    action_space = box(1, -1, 1)

    def __init__(self, length=5, ending="truncated"):
        self.length, self.ending = length, ending

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count, self.mark = 0, self.np_random.random()
        return self.observe(), {}

    def step(self, action):
        assert self.count != self.length, "stepped after the end"
        self.count += 1
        over = self.count == self.length
        terminated, truncated = self.ending != "truncated", self.ending != "terminated"
        return self.observe(), 1.0, over and terminated, over and truncated, {}

    def observe(self):
        return np.array([self.count, self.mark], np.float32)


class Bandit(gym.Env):
    """One step an episode. It refuses any action that is not exactly of its space."""

    def __init__(self, action_space, pay, observation_space=None):
        self.action_space, self.pay = action_space, pay
        self.observation_space = observation_space or box(1, 1, 1.001)

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.shown = self.observation_space.sample()
        return self.shown, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        assert getattr(action, "dtype", None) == self.action_space.dtype
        return self.shown, self.pay(self.shown, action), True, False, {}


class Constant(ft.JaxEnv):
    """One observation and a reward of 1, cut by a time limit after 5 steps."""

    observation_space, max_episode_steps = box(1), 5

    def __init__(self, action_space, terminates=False):
        self.action_space, self.terminates = action_space, terminates

    def reset(self, key):
        return 0, jnp.ones(1)

    def step(self, state, action, key):
        return state + 1, jnp.ones(1), 1.0, self.terminates & (state == 4)


@dataclass(frozen=True, kw_only=True)
class Tally(Algorithm):
    """Counts its updates, and acts with that count in thousandths. Replay shows what it saw."""

    num_envs: int = 1
    rollout_length: int = 1
    buffer_size: int = 1000
    updates_per_step: float = 1.0
    learning_starts: int = 0
    early: bool = False

    def plan(self):
        stage = FromReplay(self.update, 2, 0.9, self.updates_per_step, early=self.early)
        return Plan(
            (stage,), self.num_envs, self.rollout_length, self.buffer_size, self.learning_starts
        )

    def init(self, key, task):
        return {"updates": 0.0, "like": task.actions.empty(1)}

    def act(self, policy, memory, step, key, explore):
        like = policy["like"]
        action = jnp.full((len(step.first), *like.shape[1:]), policy["updates"] / 1000)
        return action.astype(like.dtype), memory, ()

    def update(self, state, batch, key):
        return {**state, "updates": state["updates"] + 1}, {"reward": batch.reward.mean()}


@dataclass(frozen=True, kw_only=True)
class Witness(Algorithm):
    """Has memory and two kinds of stage. Its state keeps the last rollout that it was shown."""

    num_envs: int = 2

    def plan(self):
        stages = (FromReplay(self.from_replay, 2, 0.9), FromRollout(self.from_rollout))
        return Plan(stages, self.num_envs, rollout_length=4, buffer_size=64)

    def init(self, key, task):
        names = ("count", "memory", "extras", "first", "last_reward", "env_index", "elapsed")
        seen = dict.fromkeys(names, jnp.zeros((4, self.num_envs)))
        return {"updates": 0, "updates_before_rollout": 0, "seen": seen}

    def init_memory(self, task, count):
        return jnp.zeros(count)

    def act(self, policy, memory, step, key, explore):
        age = jnp.where(step.first, 0, memory + step.last_reward)
        noise = jax.random.uniform(key, age.shape) if explore else 0
        return (age / 10 + noise / 100)[:, None], age, 2 * age

    def from_replay(self, state, batch, key):
        return {**state, "updates": state["updates"] + 1}, {"reward": batch.reward.mean()}

    def from_rollout(self, state, rollout, key):
        values = {**rollout._asdict(), **rollout.step._asdict()}
        values["count"] = rollout.step.observation[..., 0]
        seen = {name: values[name].astype(float) for name in state["seen"]}
        return {**state, "seen": seen, "updates_before_rollout": state["updates"]}, {}


class JaxCounter(ft.JaxEnv):
    """`Counter`, compiled. `spoil` replaces the observation and the reward at a given count."""

    observation_space, action_space = Counter.observation_space, Counter.action_space

    def __init__(self, length=5, spoil=(-1, 0.0, 0.0)):
        self.max_episode_steps, self.spoil = length, spoil

    def reset(self, key):
        state = jnp.array([0.0, jax.random.uniform(key)])
        return state, state

    def step(self, state, action, key):
        state = state.at[0].add(1)
        at, observation, reward = self.spoil
        spoiled = state[0] == at
        return state, jnp.where(spoiled, observation, state), jnp.where(spoiled, reward, 1.0), False


gym.register("Counter-v0", Counter)
