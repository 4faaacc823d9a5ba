"""TD3+BC at batch 1024, and SAC, in eager PyTorch with all their data on the device.

SAC acts on every step, but has no environment and stores nothing, and neither logs. So each is
faster than a real implementation on the same parts.
"""

import copy
import math

import torch
from common import Stopwatch, arguments, report
from torch import Tensor, nn

args = arguments()
torch.set_num_threads(args.threads)
torch.set_default_device(args.device)
torch.set_float32_matmul_precision("high" if args.device == "cuda" else "highest")
FEATURES, ACTIONS, BATCH = {"td3bc": (17, 6, 1024), "sac": (3, 1, 256)}[args.work]
ROWS, GAMMA, TAU = 100_000, 0.99, 0.005
DATA = torch.randn(ROWS, 2 * FEATURES + ACTIONS + 1)


def mlp(inputs: int, outputs: int) -> nn.Module:
    hidden = [nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(256, outputs))


actor = mlp(FEATURES, ACTIONS * (2 if args.work == "sac" else 1))
critics = nn.ModuleList(mlp(FEATURES + ACTIONS, 1) for _ in range(2))
target_actor, target_critics = copy.deepcopy(actor), copy.deepcopy(critics)
log_temperature = torch.zeros((), requires_grad=True)
actor_adam, critic_adam, temperature_adam = (
    torch.optim.Adam(weights, 3e-4, fused=True)
    for weights in (actor.parameters(), critics.parameters(), [log_temperature])
)


def draw_batch() -> tuple[Tensor, ...]:
    return DATA[torch.randint(ROWS, (BATCH,))].split([FEATURES, ACTIONS, 1, FEATURES], 1)


def q_values(ensemble: nn.ModuleList, observation: Tensor, action: Tensor) -> list[Tensor]:
    inputs = torch.cat([observation, action], 1)
    return [critic(inputs) for critic in ensemble]


def minimise(adam: torch.optim.Optimizer, loss: Tensor) -> None:
    adam.zero_grad()
    loss.backward(inputs=adam.param_groups[0]["params"])
    adam.step()


def regress(observation: Tensor, action: Tensor, target: Tensor) -> None:
    errors = (nn.functional.mse_loss(q, target) for q in q_values(critics, observation, action))
    minimise(critic_adam, sum(errors))


@torch.no_grad()
def follow(target: nn.Module, online: nn.Module) -> None:
    torch._foreach_lerp_(list(target.parameters()), list(online.parameters()), TAU)


def td3bc(step: int) -> None:
    observation, action, reward, next_observation = draw_batch()
    with torch.no_grad():
        noise = (0.2 * torch.randn_like(action)).clamp(-0.5, 0.5)
        next_action = (target_actor(next_observation).tanh() + noise).clamp(-1, 1)
        next_q = torch.minimum(*q_values(target_critics, next_observation, next_action))
    regress(observation, action, reward + GAMMA * next_q)
    if step % 2:
        chosen = actor(observation).tanh()
        (q,) = q_values(critics[:1], observation, chosen)
        gain = 2.5 * q.mean() / q.abs().mean().detach()
        minimise(actor_adam, nn.functional.mse_loss(chosen, action) - gain)
        follow(target_actor, actor)
        follow(target_critics, critics)


def squashed_sample(observation: Tensor) -> tuple[Tensor, Tensor]:
    mean, log_std = actor(observation).chunk(2, 1)
    log_std, noise = log_std.clamp(-20, 2), torch.randn_like(mean)
    action = (mean + log_std.exp() * noise).tanh()
    log_prob = -0.5 * noise**2 - log_std - 0.5 * math.log(2 * math.pi)
    return action, (log_prob - (1 - action**2 + 1e-6).log()).sum(1, keepdim=True)


def sac(step: int) -> None:
    observation, action, reward, next_observation = draw_batch()
    with torch.no_grad():
        squashed_sample(observation[:1])[0].cpu()
        temperature = log_temperature.exp()
        next_action, next_log_prob = squashed_sample(next_observation)
        next_q = torch.minimum(*q_values(target_critics, next_observation, next_action))
    regress(observation, action, reward + GAMMA * (next_q - temperature * next_log_prob))
    chosen, log_prob = squashed_sample(observation)
    q = torch.minimum(*q_values(critics, observation, chosen))
    minimise(actor_adam, (temperature * log_prob - q).mean())
    minimise(temperature_adam, log_temperature * (ACTIONS - log_prob.detach().mean()))
    follow(target_critics, critics)


watch, update = Stopwatch(args.steps), {"td3bc": td3bc, "sac": sac}[args.work]
for step in range(args.steps):
    watch.tick(step)
    update(step)
report(watch.rate())
