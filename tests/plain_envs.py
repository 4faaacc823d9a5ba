"""Environments for workers, which are slow to start if they have to import JAX."""

import ctypes
import os
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

import fulltilt as ft
from fulltilt.core.actions import ActionSpec


class Ticker(gym.Env):
    """Shows (steps so far, a number drawn at the reset), and pays its action for 3 to 7 steps."""

    observation_space = gym.spaces.Box(0, 10, (2,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, pause=0.0):
        self.pause = pause

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown, self.length = (
            np.float32([0, self.np_random.random()]),
            self.np_random.integers(3, 8),
        )
        return self.shown, {}

    def step(self, action):
        assert self.shown[0] < self.length, "stepped after the end"
        time.sleep(self.pause * self.shown[1].item())
        # The same array each time, as some environments give.
        self.shown[0] += 1
        over = self.shown[0] == self.length
        return (
            self.shown,
            float(action),
            over and self.length % 2,
            over and self.length % 2 == 0,
            {},
        )


class Faulty(Ticker):
    """Fails at its tenth step. With `once`, only the copy that first makes that file does."""

    def __init__(self, how, once=None):
        super().__init__()
        self.how, self.once, self.steps = how, once, 0

    def step(self, action):
        self.steps += 1
        if self.steps == 10 and self.is_first():
            self.fail()
        return super().step(action)

    def is_first(self):
        try:
            return self.once is None or Path(self.once).touch(exist_ok=False) is None
        except FileExistsError:
            return False

    def fail(self):
        if self.how == "raise":
            raise ZeroDivisionError("the simulator broke")
        if self.how == "exit":
            os._exit(7)
        if self.how == "crash":
            ctypes.string_at(0)
        # Inside C, and without letting go of the interpreter's lock.
        (ctypes.PyDLL(None).sleep if self.how == "freeze" else time.sleep)(1000)


class WithoutJax(Ticker):
    def step(self, action):
        assert "jax" not in sys.modules
        return super().step(action)


class Signing(Ticker):
    """Leaves a file that names its network and its process."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def step(self, action):
        network = Path("/proc/self/ns/net").stat().st_ino
        (self.folder / f"{network}-{os.getpid()}.signed").touch()
        return super().step(action)


def report(time):
    """The info after so many steps. A reset leaves `cost` out."""
    return {"turn": time % 2, "pair": np.float32([time, -time]), "cost": 10.0 * time}


class Reporter(gym.Env):
    """Shows its time, and pays its action. Its info is `report(time)`, and an unused key."""

    observation_space = gym.spaces.Box(0, 10, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, length=5, change=dict):
        self.length, self.change = length, change

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observe(), {"turn": 0, "pair": [0, 0], "text": "unused"}

    def step(self, action):
        self.time += 1
        info = self.change(report(self.time) | {"text": "unused"})
        return self.observe(), float(action), self.time == self.length, False, info

    def observe(self):
        return np.float32([self.time])


class NestedReporter(Reporter):
    """The same, with the time in three arrays of different kinds."""

    observation_space = gym.spaces.Dict(
        time=gym.spaces.Box(0, 10, (1,), np.float32),
        more=gym.spaces.Tuple([gym.spaces.Discrete(9), gym.spaces.Box(0, 255, (2, 2), np.uint8)]),
    )

    def observe(self):
        return {"time": super().observe(), "more": (self.time, np.full((2, 2), self.time, "uint8"))}


class ReporterAdapter(ft.EnvAdapter):
    """`Reporter` as an adapter, whose simulator is a list that holds the time."""

    observation_space, action_space = Reporter.observation_space, Reporter.action_space

    def make(self):
        return [0]

    def reset(self, clock, seed):
        clock[0] = 0
        return clock, {}

    def step(self, clock, action):
        clock[0] += 1
        return clock, action, clock[0] == 5, False, report(clock[0])


class BatchedReporterAdapter(ft.BatchedEnvAdapter):
    observation_space, action_space = Reporter.observation_space, Reporter.action_space

    def make(self, num_envs):
        return np.zeros((num_envs, 1), int)

    def reset(self, clocks, seeds):
        clocks[list(seeds)] = 0
        return clocks, {}

    def step(self, clocks, action):
        clocks += 1
        time = clocks[:, 0]
        info = {"turn": time % 2, "pair": clocks * [1, -1], "cost": 10 * time}
        return clocks, action, time == 5, np.zeros(len(time), bool), info


def shaped(adapter, simulator, reward, terminated, info):
    """A `training_signal` that adds the cost, and terminates at the second step too."""
    return reward + info["cost"], terminated | (info["cost"] == 20)


def allowed_at(time):
    """Of three actions, one is allowed at odd times and two at even ones."""
    return np.int8([time % 3 == i or (time % 2 == 0 and (time + 1) % 3 == i) for i in range(3)])


class Gated(gym.Env):
    """Shows its time, pays its action, and fails at one that `allowed_at` forbids.

    `where` says how it gives its mask, and `spoil` may change that from (time, mask).
    """

    action_space = gym.spaces.Discrete(3)

    def __init__(self, where="info", length=5, spoil=lambda time, mask: mask):
        self.where, self.length, self.spoil = where, length, spoil
        self.observation_space = gym.spaces.Box(0, 10, (1,), np.float32)
        if where == "observation":
            mask = gym.spaces.MultiBinary(3)
            self.observation_space = gym.spaces.Dict(time=self.observation_space, action_mask=mask)
        if where == "method":
            self.action_masks = self.mask

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.report()

    def step(self, action):
        assert allowed_at(self.time)[action], f"{action} is forbidden at {self.time}"
        self.time += 1
        observation, info = self.report()
        return observation, float(action), False, self.time == self.length, info

    def mask(self):
        return self.spoil(self.time, allowed_at(self.time))

    def report(self):
        observation = np.float32([self.time])
        if self.where == "observation":
            return {"time": observation, "action_mask": self.mask()}, {}
        gives = self.where == "info" and self.mask() is not None
        return observation, {"action_mask": self.mask()} if gives else {}


class GatedAdapter(ft.EnvAdapter):
    observation_space, action_space = Gated().observation_space, Gated.action_space

    def make(self):
        return Gated(where=None)

    def reset(self, env, seed):
        return env.reset()

    def step(self, env, action):
        return env.step(action)

    def action_masks(self, env):
        return env.mask()


class BatchedGatedAdapter(ft.BatchedEnvAdapter):
    """Its copies end after 5, 3, 5, ... steps."""

    observation_space, action_space = Gated().observation_space, Gated.action_space
    deterministic = True

    def make(self, num_envs):
        return [Gated(None, 5 - 2 * (i % 2)) for i in range(num_envs)]

    def reset(self, envs, seeds):
        for i in seeds:
            envs[i].reset()
        return [[env.time] for env in envs], {"action_mask": np.stack([x.mask() for x in envs])}

    def step(self, envs, actions):
        results = [env.step(action)[:4] for env, action in zip(envs, actions, strict=True)]
        info = {"action_mask": np.stack([env.mask() for env in envs])}
        return *map(np.array, zip(*results, strict=True)), info


class Picky(gym.Env):
    """Takes only actions that its space contains. Its masks, for any space, are drawn at reset."""

    observation_space = gym.spaces.Box(0, 1, (1,), np.float32)

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        counts = ActionSpec.of(self.action_space).counts
        self.flags = np.concatenate([self.np_random.permutation(n) > 0 for n in counts])
        return self.np_random.random(1, np.float32), {}

    def action_masks(self):
        return self.flags

    def step(self, action):
        assert self.action_space.contains(action), action
        return np.zeros(1, np.float32), 0.0, True, False, {}


class Course(gym.Env):
    """Takes `length` steps, as that was at its reset, and pays `pay` for each."""

    observation_space = gym.spaces.Box(0, 100, (1,), np.float32)
    action_space = gym.spaces.Discrete(3)
    pay = 1.0

    def __init__(self, info=lambda time: {}):
        self.length, self.info = 3, info

    def reset(self, *, seed=None, options=None):
        self.time, self.end = 0, self.length
        return np.float32([0]), self.info(0)

    def step(self, action):
        self.time += 1
        return np.float32([self.time]), self.pay, self.time == self.end, False, self.info(self.time)

    def lengthen(self, by=1):
        self.length += by
        return self.length

    def exit_once(self, mark):
        if not Path(mark).exists():
            Path(mark).touch()
            os._exit(3)


def progress(time):
    """An `info` for `Course`: keys on every step, on the reset, on one step, and on the last."""
    rarely = {0: {"level": 7}, 1: {"early": np.float32([0.5])}, 3: {"is_success": True}}
    return {"time": time, "text": "unused", **rarely.get(time, {"early": None})}


class Flicker(gym.Env):
    """Stacks of noise that share no frames, in episodes of two steps."""

    observation_space = gym.spaces.Box(0, 255, (4, 36, 36), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.noise(), {}

    def step(self, action):
        self.time += 1
        return self.noise(), float(action), self.time == 2, False, {}

    def noise(self):
        return self.np_random.integers(0, 256, (4, 36, 36), np.uint8)
