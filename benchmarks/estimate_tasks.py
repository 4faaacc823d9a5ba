"""Tasks that play thousands of episodes at once, so that a policy's true return is known."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

import fulltilt as ft

Random = np.random.Generator
Act = Callable[[np.ndarray], np.ndarray]


class Task(NamedTuple):
    kind: str
    horizon: int
    gamma: float
    episodes: int
    actions: spaces.Space
    start: Callable[[Random, int], np.ndarray]
    # From the observations, the actions and the time, to the next ones, rewards and terminations.
    step: Callable[[Random, np.ndarray, np.ndarray, int], tuple]
    # The action of a rule with this much skill, from 0 to 1.
    rule: Callable[[np.ndarray, float], np.ndarray]
    # The log's share of random discrete actions, or its noise on continuous ones.
    exploration: float
    logs_probabilities: bool = True

    def play(self, act: Act, count: int, random: Random) -> list[np.ndarray]:
        """Observations, actions, rewards, terminations, next observations, and which steps count.

        Each has leading axes (episode, step).
        """
        seen, is_alive, steps = self.start(random, count), np.ones(count, bool), []
        for time in range(self.horizon):
            action = np.asarray(act(seen.astype(np.float32)))
            after, reward, terminated = self.step(random, seen, action, time)
            terminated = np.broadcast_to(terminated, count)
            steps.append((seen, action, reward, terminated, after, is_alive))
            is_alive = is_alive & ~terminated
            seen = np.where(is_alive[:, None], after, seen)
        return [np.stack(column, axis=1) for column in zip(*steps, strict=True)]

    def true_return(self, act: Act) -> float:
        _, _, rewards, _, _, counts = self.play(
            act, 1_000_000 // self.horizon, Random(np.random.PCG64(1))
        )
        return float(np.mean((rewards * counts) @ self.gamma ** np.arange(self.horizon)))

    def log(self, random: Random, skill: float = 0.5) -> ft.Dataset:
        def explore(seen: np.ndarray) -> np.ndarray:
            action = self.rule(seen, skill)
            if isinstance(self.actions, spaces.Box):
                return np.clip(action + random.normal(0, self.exploration, action.shape), -1, 1)
            at_random = random.integers(self.actions.n, size=len(seen))
            return np.where(random.random(len(seen)) < self.exploration, at_random, action)

        *columns, counts = self.play(explore, self.episodes, random)
        is_last = np.broadcast_to(np.arange(self.horizon) == self.horizon - 1, counts.shape)
        seen, action, reward, terminated, after, is_last = (x[counts] for x in (*columns, is_last))
        log_probabilities = None
        if isinstance(self.actions, spaces.Discrete) and self.logs_probabilities:
            follows = action == self.rule(seen.astype(np.float32), skill)
            chance = self.exploration / self.actions.n + (1 - self.exploration) * follows
            log_probabilities = np.log(chance)
        return ft.Dataset.from_arrays(
            observations=seen,
            actions=action,
            rewards=reward,
            terminations=terminated,
            truncations=is_last & ~terminated,
            next_observations=after,
            log_probabilities=log_probabilities,
            action_space=self.actions,
        )


def _normal(size: int, deviation: float = 1.0) -> Callable[[Random, int], np.ndarray]:
    return lambda random, count: random.normal(0, deviation, (count, size))


def _box(size: int) -> spaces.Box:
    return spaces.Box(-1, 1, (size,), np.float32)


_TASTES, _FADS = np.random.default_rng(0).normal(size=(2, 5, 8))


def _click(random: Random, seen: np.ndarray, item: np.ndarray, _: int) -> tuple:
    appeal = (seen @ _TASTES)[np.arange(len(seen)), item]
    return seen, 1.0 * (random.random(len(seen)) < 1 / (1 + np.exp(3.5 - appeal / 2))), True


def _sell(random: Random, seen: np.ndarray, price: np.ndarray, _: int) -> tuple:
    best = 0.6 * np.tanh(seen[:, 0] - seen[:, 1] * seen[:, 2])
    return (
        seen,
        5 + seen[:, 0] - 4 * (price[:, 0] - best) ** 2 + random.normal(size=len(seen)),
        True,
    )


def _treat(random: Random, seen: np.ndarray, doses: np.ndarray, time: int) -> tuple:
    needed, count = (seen[:, 1:] * [4, 3]).astype(int), len(seen)
    error = abs(doses // 3 - needed[:, 0]) + abs(doses % 3 - needed[:, 1])
    sickness = seen[:, 0] + 0.22 * error - 0.15 + random.normal(0, 0.15, count)
    outcome = np.where(random.random(count) < 1 / (1 + np.exp(-1.5 * sickness)), -1.0, 1.0)
    return np.c_[sickness, random.random((count, 2))], outcome * (time == 7), time == 7


def _doses(seen: np.ndarray, skill: float) -> np.ndarray:
    doses = ((skill * seen[:, 1:] + (1 - skill) * 0.4) * [4, 3]).astype(int).clip(0, [3, 2])
    return doses @ [3, 1]


def _stock(random: Random, seen: np.ndarray, order: np.ndarray, _: int) -> tuple:
    stock, usual = np.minimum(seen[:, 0] + 2 * order, 20), seen[:, 1]
    sold = np.minimum(stock, random.poisson(usual))
    usual = np.clip(4 + 0.8 * (usual - 4) + random.normal(0, 0.7, len(seen)), 0.5, 9)
    return np.c_[stock - sold, usual], 3 * sold - 2 * order - 0.3 * (stock - sold), False


def _order(seen: np.ndarray, skill: float) -> np.ndarray:
    return ((1 + skill * (seen[:, 1] + 1) - seen[:, 0]) / 2).round().clip(0, 4).astype(int)


def _power(seen: np.ndarray, skill: float) -> np.ndarray:
    return np.clip(-skill * seen @ [[1.2], [0.3], [0.25]] + 0.15 * (1 - skill), -1, 1)


def _heat(random: Random, seen: np.ndarray, power: np.ndarray, _: int) -> tuple:
    room, radiator, outside = seen.T
    after = np.c_[
        room + 0.2 * (radiator - room) + 0.1 * (outside - room),
        0.6 * radiator + 0.8 * power[:, 0],
        0.95 * outside,
    ] + random.normal(0, [0.05, 0.05, 0.25], seen.shape)
    return after, -abs(after[:, 0]) - 0.1 * power[:, 0] ** 2, False


def _balance(random: Random, seen: np.ndarray, push: np.ndarray, _: int) -> tuple:
    angle, speed = seen.T
    speed = speed + 0.1 * np.sin(angle) + 0.06 * (push - 1) + random.normal(0, 0.04, len(seen))
    angle = angle + 0.2 * speed
    return np.c_[angle, speed], np.ones(len(seen)), abs(angle) > 0.5


def _push(seen: np.ndarray, skill: float) -> np.ndarray:
    lean = seen[:, 0] + (0.1 + 0.9 * skill) * seen[:, 1]
    return 1 - np.sign(lean).astype(int) * (abs(lean) > 0.35 - 0.25 * skill)


def _steer(random: Random, seen: np.ndarray, move: np.ndarray, _: int) -> tuple:
    after = seen + 0.2 * move + random.normal(0, 0.05, seen.shape)
    has_arrived = np.linalg.norm(after, axis=1) < 0.25
    return after, 1.0 * has_arrived, has_arrived


def _heading(seen: np.ndarray, skill: float) -> np.ndarray:
    towards = -seen / np.linalg.norm(seen, axis=1, keepdims=True)
    return (0.2 + 0.6 * skill) * towards + 0.4 * (1 - skill) * towards[:, ::-1] * [1, -1]


TASKS = {
    "Recommending": Task(
        "discrete, sparse, one step", 1, 1.0, 20_000, spaces.Discrete(8), _normal(5), _click,
        lambda seen, skill: (seen @ (skill * _TASTES + (1 - skill) * _FADS)).argmax(1), 0.5,
    ),
    "Pricing": Task(
        "continuous, dense, one step", 1, 1.0, 5_000, _box(1), _normal(3), _sell,
        lambda seen, skill: 0.6 * skill * np.tanh(seen[:, :1]) + 0.5 * (1 - skill), 0.5,
    ),
    "Dosing": Task(
        "discrete, sparse, 8 steps", 8, 1.0, 2_000, spaces.Discrete(12),
        lambda random, count: np.c_[random.normal(0, 0.7, count), random.random((count, 2))],
        _treat, _doses, 0.5, logs_probabilities=False,
    ),
    "Stocking": Task(
        "discrete, dense, 30 steps", 30, 0.97, 500, spaces.Discrete(5),
        lambda random, count: np.c_[random.integers(10, size=count), random.uniform(2, 6, count)],
        _stock, _order, 0.4,
    ),
    "Heating": Task(
        "continuous, dense, 100 steps", 100, 0.98, 200, _box(1), _normal(3, 0.7), _heat,
        _power, 0.4,
    ),
    "Balancing": Task(
        "discrete, dense, 200 steps", 200, 0.99, 400, spaces.Discrete(3), _normal(2, 0.1),
        _balance, _push, 0.3,
    ),
    "Docking": Task(
        "continuous, sparse, 40 steps", 40, 0.95, 1_000, _box(2), _normal(2, 1.2), _steer,
        _heading, 0.5,
    ),
}  # fmt: skip
