"""Atari games through ale-py's vector environment, with the protocol of Hessel et al. (2018)."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from fulltilt.core.errors import InputError, nearest
from fulltilt.core.settings import Setting, validate
from fulltilt.core.spaces import Parts
from fulltilt.envs.adapters.atari_scores import RANDOM_AND_HUMAN
from fulltilt.envs.simulators import Outcome
from fulltilt.system.extras import install_command

_FRAMES_PER_STEP, _MOST_FRAMES = 4, 108_000
# A policy that is stuck in a loop is shaken out of it.
EVALUATION_EPSILON = 0.001


@dataclass(frozen=True)
class Rules:
    """The settings of an Atari game. The last two change only what the learner is trained on."""

    sticky_actions: Annotated[
        float, Setting("Atari: probability that a frame repeats the last action.", high=1)
    ] = 0.0
    noops: Annotated[
        int,
        Setting("Atari: a game starts with fewer no-op frames than this, at random.", high=1000),
    ] = 30
    life_loss: Annotated[
        bool, Setting("Atari: train as if a lost life were a termination (episodic life).")
    ] = True
    clip_rewards: Annotated[bool, Setting("Atari: train on rewards clipped to [-1, 1].")] = True

    def __post_init__(self) -> None:
        validate(self)


def names_a_game(env_id: str) -> bool:
    return bool(re.match(r"(ale_py:)?ale/|\w+(NoFrameskip|Deterministic)-v\d$", env_id, re.I))


class Game:
    max_episode_steps = _MOST_FRAMES // _FRAMES_PER_STEP

    def __init__(self, env_id: str, rules: Rules) -> None:
        try:
            from ale_py import roms
        except ImportError as error:
            raise InputError(
                f"{env_id} needs Atari. Install it: {install_command('atari')}"
            ) from error
        known = {f"ALE/{rom.title().replace('_', '')}-v5": rom for rom in roms.get_all_rom_ids()}
        if (rom := known.get(env_id.removeprefix("ale_py:"))) is None:
            title = re.sub(r".*/|(NoFrameskip|Deterministic)?-v\d+$", "", env_id)
            hint = nearest(title, (name[4:-3] for name in known), shown="ALE/{}-v5")
            raise InputError(f"There is no game {env_id!r}.{hint} Ids are like ALE/MsPacman-v5.")
        self.rom, self.rules = rom, rules
        probe = self.vector(1)
        self.observation_space = probe.single_observation_space
        self.action_space = probe.single_action_space

    def vector(self, count: int, **details: Any) -> Any:
        from ale_py.vector_env import AtariVectorEnv

        try:
            return AtariVectorEnv(
                self.rom,
                count,
                frameskip=_FRAMES_PER_STEP,
                max_num_frames_per_episode=_FRAMES_PER_STEP * self.max_episode_steps,
                repeat_action_probability=self.rules.sticky_actions,
                noop_max=self.rules.noops,
                use_fire_reset=False,
                reward_clipping=False,
                **details,
            )
        except RuntimeError as error:
            raise InputError(
                f"ale-py cannot play {self.rom} ({error}). Choose another game."
            ) from error

    def normalised(self, score: float) -> float | None:
        """0 for random play and 1 for a human tester's, in the 57 games where those are known."""
        if self.rom not in RANDOM_AND_HUMAN:
            return None
        random, human = RANDOM_AND_HUMAN[self.rom]
        return (score - random) / (human - random)


class Emulators:
    """An episode is a whole game. Each begins from a seed, so ale-py never resets by itself."""

    takes_seeds = True
    resetting: np.ndarray | None = None

    def __init__(self, game: Game, count: int, **details: Any) -> None:
        self.count, self._rules, self._env = count, game.rules, game.vector(count, **details)

    def reset(self, seeds: Mapping[int, int]) -> Parts:
        mask = np.isin(np.arange(self.count), list(seeds))
        seen, info = self._env.reset(
            seed=np.array([seeds[i] for i in sorted(seeds)]),
            options=None if mask.all() else {"reset_mask": mask},
        )
        self._lives = info["lives"]
        return (seen,)

    def step(self, actions: np.ndarray) -> Outcome:
        seen, points, terminated, truncated, info = self._env.step(actions)
        lost = (info["lives"] < self._lives) & (info["lives"] > 0) & self._rules.life_loss
        self._lives, reward = info["lives"], points.astype(np.float32)
        told = (reward.clip(-1, 1) if self._rules.clip_rewards else reward, terminated | lost)
        return Outcome((seen,), reward, terminated, truncated, (terminated | truncated).any(), told)
