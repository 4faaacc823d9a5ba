"""PPO as one flat script."""

import gymnasium as gym
import harness
import numpy as np
import torch
from harness import lap
from torch import nn

ENVS, STEPS, ITERATIONS, MINIBATCH = 4, 128, 2000, 128
envs = gym.vector.SyncVectorEnv([lambda: gym.make("Pendulum-v1")] * ENVS)


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)
    )


actor, critic, log_std = mlp(), mlp(), nn.Parameter(torch.zeros(1))
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters(), log_std], 3e-4)
seen, taken = torch.zeros(STEPS, ENVS, 3), torch.zeros(STEPS, ENVS, 1)
log_probs, rewards, values, ends = torch.zeros(4, STEPS, ENVS)
observation = torch.tensor(envs.reset(seed=0)[0])

for _iteration in range(ITERATIONS):
    for step in range(STEPS):
        lap("inference")
        with torch.no_grad():
            policy = torch.distributions.Normal(actor(observation), log_std.exp())
            action = policy.sample()
            log_prob, value = policy.log_prob(action).sum(1), critic(observation)[:, 0]
        lap("environment")
        after, reward, terminated, truncated, _ = envs.step(action.numpy())
        lap("replay")
        seen[step], taken[step], log_probs[step], values[step] = (
            observation,
            action,
            log_prob,
            value,
        )
        rewards[step] = torch.tensor(reward)
        ends[step] = torch.tensor(np.logical_or(terminated, truncated))
        lap("other")
        observation = torch.tensor(after)

    lap("learner")
    with torch.no_grad():
        advantages, trace, next_value = torch.zeros(STEPS, ENVS), 0, critic(observation)[:, 0]
        for t in reversed(range(STEPS)):
            discount = 0.99 * (1 - ends[t])
            trace = rewards[t] + discount * (next_value + 0.95 * trace) - values[t]
            advantages[t], next_value = trace, values[t]
    columns = [x.flatten(0, 1) for x in (seen, taken, log_probs, advantages, advantages + values)]
    for _epoch in range(10):
        for rows in torch.randperm(STEPS * ENVS).split(MINIBATCH):
            inputs, actions, old, advantage, target = (column[rows] for column in columns)
            policy = torch.distributions.Normal(actor(inputs), log_std.exp())
            ratio = (policy.log_prob(actions).sum(1) - old).exp()
            gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
            optimizer.zero_grad()
            (0.5 * ((critic(inputs)[:, 0] - target) ** 2).mean() - gain).backward()
            optimizer.step()
    harness.lap("other")
