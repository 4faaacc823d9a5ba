"""What the peers' runners in the race share: their instructions, and the test of a policy.

It runs in the peer's virtual environment. The peer's clock starts with its process, and stands
still while it is evaluated.
"""

import json
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace

import gymnasium as gym
import numpy as np

Act = Callable[[np.ndarray], np.ndarray]

# A peer is evaluated whenever its steps have grown by this factor.
GROWTH = 1.1


def instructions() -> SimpleNamespace:
    return SimpleNamespace(**json.loads(sys.argv[1]))


class Episodes:
    """Plays episodes side by side, and keeps its environments for the next time."""

    def __init__(self, env: str) -> None:
        self.env, self.copies = env, list[gym.Env]()

    def mean_return(self, act: Act, episodes: int, first_seed: int) -> float:
        self.copies += [gym.make(self.env) for _ in range(episodes - len(self.copies))]
        seen = np.array([self.copies[i].reset(seed=first_seed + i)[0] for i in range(episodes)])
        playing, total = set(range(episodes)), 0.0
        while playing:
            actions = np.asarray(act(seen))
            for i in sorted(playing):
                seen[i], reward, terminated, truncated, _ = self.copies[i].step(actions[i])
                total += float(reward)
                if terminated or truncated:
                    playing.remove(i)
        return total / episodes


class Referee:
    """Ends the process, with a line of JSON, once a policy passes or the time is up."""

    def __init__(self, race: SimpleNamespace, first_look: int) -> None:
        self.race, self.due, self.paused = race, first_look, 0.0
        self.episodes = Episodes(race.env)

    def seconds(self) -> float:
        return time.time() - self.race.started - self.paused

    def look(self, steps: int, act: Act) -> None:
        seconds, race = self.seconds(), self.race
        out_of_time = seconds >= race.limit
        if steps < self.due and not out_of_time:
            return
        began, self.due = time.time(), steps * GROWTH
        score = self.episodes.mean_return(act, 10, first_seed=0)
        if score >= race.mark:
            score = self.episodes.mean_return(act, race.fresh_episodes, first_seed=1000 + steps)
        if score >= race.mark or out_of_time:
            found = {"reached": score >= race.mark, "seconds": seconds, "steps": steps}
            print(json.dumps(found | {"score": score}))
            raise SystemExit
        self.paused += time.time() - began
