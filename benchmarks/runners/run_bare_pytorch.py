"""Rainbow's acting, loss and Adam step in eager PyTorch, on one fixed batch.

It has no emulator and no replay, so it is faster than any real implementation on the same parts.
"""

import copy

import torch
from common import Stopwatch, arguments, report
from torch import Tensor, nn

args = arguments()
torch.set_num_threads(args.threads)
torch.set_default_device(args.device)
torch.set_float32_matmul_precision("high" if args.device == "cuda" else "highest")
ACTIONS, ATOMS, BATCH = 6, 51, 32
CONVOLUTIONS, FEATURES, HIDDEN, STEPS_PER_UPDATE = {
    "rainbow-canonical": ([(4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)], 3136, 512, 4),
    "rainbow-data-efficient": ([(4, 32, 5, 5), (32, 64, 5, 5)], 576, 256, 1),
}[args.work]
SUPPORT = torch.linspace(-10, 10, ATOMS)


class Noisy(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.mean, self.spread = nn.Linear(inputs, outputs), nn.Linear(inputs, outputs)
        self.draw()

    def draw(self) -> None:
        normal = [torch.randn(size) for size in self.mean.weight.shape]
        self.after, before = (x.sign() * x.abs().sqrt() for x in normal)
        self.noise = torch.outer(self.after, before)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.mean.weight + self.spread.weight * self.noise
        return nn.functional.linear(x, weight, self.mean.bias + self.spread.bias * self.after)


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers = [part for shape in CONVOLUTIONS for part in (nn.Conv2d(*shape), nn.ReLU())]
        self.torso = nn.Sequential(*layers, nn.Flatten())
        self.value, self.advantage = (
            nn.Sequential(Noisy(FEATURES, HIDDEN), nn.ReLU(), Noisy(HIDDEN, outputs * ATOMS))
            for outputs in (1, ACTIONS)
        )

    def forward(self, frames: Tensor) -> Tensor:
        features = self.torso(frames)
        advantage = self.advantage(features).view(-1, ACTIONS, ATOMS)
        return self.value(features)[:, None] + advantage - advantage.mean(1, keepdim=True)

    def draw(self) -> None:
        for layer in self.modules():
            if isinstance(layer, Noisy):
                layer.draw()

    @torch.no_grad()
    def best(self, frames: Tensor) -> Tensor:
        return (self(frames).softmax(-1) @ SUPPORT).argmax(1)


online, rows = Network(), torch.arange(BATCH)
target, adam = copy.deepcopy(online), torch.optim.Adam(online.parameters(), 1e-4, eps=1.5e-4)
seen, next_seen = torch.rand(2, BATCH, 4, 84, 84)
taken, rewards = torch.randint(ACTIONS, (BATCH,)), torch.randn(BATCH, 1)


def update() -> None:
    with torch.no_grad():
        target.draw()
        chances = target(next_seen)[rows, online.best(next_seen)].softmax(-1)
        place = ((rewards + 0.97 * SUPPORT).clamp(-10, 10) + 10) / 0.4
        shares = (1 - (place[..., None] - torch.arange(ATOMS)).abs()).clamp(min=0)
        wanted = (chances[..., None] * shares).sum(1)
    adam.zero_grad()
    nn.functional.cross_entropy(online(seen)[rows, taken], wanted).backward()
    nn.utils.clip_grad_norm_(online.parameters(), 10)
    adam.step()


watch = Stopwatch(args.steps)
for step in range(0, args.steps, STEPS_PER_UPDATE):
    watch.tick(step)
    online.draw()
    for _ in range(STEPS_PER_UPDATE):
        online.best(seen[:1]).item()
    update()
report(watch.rate())
