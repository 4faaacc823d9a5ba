"""DQN as one flat script. Each phase has a place for a planted bottleneck."""

import collections
import random
from typing import Any

import gymnasium as gym
import harness
import numpy as np
import torch
from harness import PLANT, lap
from torch import nn
from torch.utils.tensorboard import SummaryWriter


class Simulator(gym.Wrapper):
    def step(self, action: Any) -> Any:
        harness.plant("environment", 0.002)()
        return super().step(action)


def mlp(width: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(4, width), nn.ReLU(), nn.Linear(width, width), nn.Linear(width, 2)
    )


env, eval_env = Simulator(gym.make("CartPole-v1")), gym.make("CartPole-v1")
width = 1024 if PLANT == "learner" else 64
q, target = mlp(width), mlp(width)
optimizer, writer = torch.optim.Adam(q.parameters(), 1e-3), SummaryWriter("tensorboard")
replay: collections.deque = collections.deque(maxlen=100_000)
# A replay that is copied whole for each batch.
padding = [(np.zeros(4), 0, 0.0, np.zeros(4), False)] * (4_000_000 if PLANT == "replay" else 0)
passes, scalars = (40 if PLANT == "inference" else 1), (30 if PLANT == "logging" else 0)
eval_every = 20 if PLANT == "evaluation" else 10**9
observation, _ = env.reset(seed=0)

for step in range(1, 500_000):
    lap("inference")
    with torch.no_grad():
        votes = sum(q(torch.as_tensor(observation)) for _ in range(passes))
    action = int(votes.argmax()) if random.random() > 0.1 else env.action_space.sample()
    lap("environment")
    after, reward, terminated, truncated, _ = env.step(action)
    lap("replay")
    replay.append((observation, action, reward, after, terminated))
    lap("environment")
    observation = env.reset()[0] if terminated or truncated else after
    lap("other")

    if step > 64 and step % 4 == 0:
        lap("replay")
        batch = random.sample(replay if not padding else list(replay) + padding, 64)
        lap("learner")
        before, actions, rewards, later, ended = (
            torch.tensor(np.array(x)) for x in zip(*batch, strict=True)
        )
        with torch.no_grad():
            wanted = rewards + 0.99 * ~ended * target(later.float()).max(1).values
        loss = ((q(before.float()).gather(1, actions[:, None])[:, 0] - wanted) ** 2).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 500 == 0:
            target.load_state_dict(q.state_dict())
        lap("other")

    for index in range(scalars):
        writer.add_scalar(f"debug/{index}", reward, step)
    if step % eval_every == 0:
        for _episode in range(50):
            state, over = eval_env.reset()[0], False
            while not over:
                state, _, fell, cut, _ = eval_env.step(int(q(torch.as_tensor(state)).argmax()))
                over = fell or cut
