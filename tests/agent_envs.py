"""Tiny PettingZoo environments whose every return can be worked out by hand."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class Shifts(ParallelEnv):
    """Four steps. One agent leaves after two, one joins then, and one stays. One never comes.

    Each sees its own number and the time.
    """

    metadata = {"name": "shifts"}
    possible_agents = ["early", "steady", "late", "absent"]
    PAY = {"early": [1, 2], "steady": [10, 20, 30, 40], "late": [None, 5, 300, 400]}

    def __init__(self, actions=None):
        self.actions = actions or spaces.Discrete(2)

    def observation_space(self, agent):
        return spaces.Box(0, 9, (2,))

    def action_space(self, agent):
        return self.actions

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["early", "steady"]
        return self.seen(self.agents), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        assert all(action in self.actions for action in actions.values())
        self.time += 1
        told = self.agents + ["late"] * (self.time == 2)
        rewards = {agent: self.PAY[agent][self.time - 1] for agent in told}
        terminated = {agent: agent == "early" and self.time == 2 for agent in told}
        truncated = dict.fromkeys(told, self.time == 4)
        self.agents = [agent for agent in told if not (terminated[agent] or truncated[agent])]
        infos = {agent: {"time": self.time} for agent in told}
        return self.seen(told), rewards, terminated, truncated, infos

    def seen(self, agents):
        return {x: np.array([self.possible_agents.index(x), self.time], np.float32) for x in agents}


class Sticks(AECEnv):
    """Players take one or two sticks in turn, and whoever takes the last wins.

    From four, the first wins by leaving three. An illegal move raises.
    """

    metadata = {"name": "sticks"}
    possible_agents = ["player_0", "player_1"]

    def __init__(self, sticks=4, most=2):
        self.sticks, self.most = sticks, most

    def observation_space(self, agent):
        return spaces.Discrete(self.sticks + 1)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.left, self.agents, self.agent_selection = (
            self.sticks,
            [*self.possible_agents],
            "player_0",
        )
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.tell()

    def tell(self):
        mask = np.arange(2) < min(self.left, self.most)
        self.infos = {agent: {"action_mask": mask} for agent in self.agents}

    def observe(self, agent):
        return self.left

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        assert self.infos[mover]["action_mask"][action], "an illegal move"
        self.left -= int(action) + 1
        self.agent_selection = next(agent for agent in self.agents if agent != mover)
        if not self.left:
            self.rewards = {mover: 1, self.agent_selection: -1}
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()
        return self.tell()


class Signal(ParallelEnv):
    """One step, for unlike agents. Each is paid for repeating its cue, and one has a mask."""

    metadata = {"name": "signal"}
    possible_agents = ["caller", "walker_0", "walker_1"]

    def observation_space(self, agent):
        if agent == "caller":
            return spaces.Discrete(2, start=1)
        return spaces.Dict(cue=spaces.Discrete(3), action_mask=spaces.MultiBinary(4))

    def action_space(self, agent):
        return spaces.Discrete(2, start=1) if agent == "caller" else spaces.Discrete(4)

    def reset(self, seed=None, options=None):
        self.agents, random = [*self.possible_agents], np.random.default_rng(seed)
        self.cues = dict(zip(self.agents, random.integers([1, 0, 0], 3).tolist(), strict=True))
        return self.seen(), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert 3 not in actions.values(), "an illegal move"
        pay = {"caller": 4.0, "walker_0": 1.0, "walker_1": 1.0}
        rewards = {agent: pay[agent] * (actions[agent] == cue) for agent, cue in self.cues.items()}
        flags = [dict.fromkeys(self.agents, value) for value in (True, False)]
        self.agents = []
        return self.seen(), rewards, *flags, {}

    def seen(self):
        mask = np.array([1, 1, 1, 0], np.int8)
        return {
            x: cue if x == "caller" else {"cue": cue, "action_mask": mask}
            for x, cue in self.cues.items()
        }
