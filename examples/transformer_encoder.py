"""A Transformer as the encoder of a history: recall a signal that was shown three steps ago."""

import equinox as eqx
import jax
import numpy as np
from jax import Array

import fulltilt as ft


class Attention(eqx.Module):
    """One block. It is made from the shape of one input, and called on one input."""

    embed: eqx.nn.Linear
    positions: Array
    attend: eqx.nn.MultiheadAttention
    norm: eqx.nn.LayerNorm
    mix: eqx.nn.MLP

    def __init__(self, shape: tuple[int, ...], key: Array, width: int = 16) -> None:
        (steps, features), keys = shape, jax.random.split(key, 4)
        self.embed = eqx.nn.Linear(features, width, key=keys[0])
        self.positions = jax.random.normal(keys[1], (steps, width))
        self.attend = eqx.nn.MultiheadAttention(2, width, key=keys[2])
        self.norm = eqx.nn.LayerNorm(width)
        self.mix = eqx.nn.MLP(width, width, 2 * width, 1, jax.nn.gelu, key=keys[3])

    def __call__(self, history: Array) -> Array:
        tokens = jax.vmap(self.embed)(history) + self.positions
        latest = tokens[-1] + self.attend(tokens[-1:], tokens, tokens)[0]
        return latest + self.mix(self.norm(latest))


rng = np.random.default_rng(0)
signal, actions = rng.choice([-1.0, 1.0], (4_000, 1)), rng.integers(2, size=4_000)
data = ft.Dataset.from_arrays(
    observations=signal,
    actions=actions,
    rewards=actions == (np.roll(signal[:, 0], 3) > 0),
    terminations=np.zeros(4_000),
)
algo = ft.CQL(
    encoder=Attention, history=4, hidden=(32,), batch_size=64, learning_rate=3e-3, gamma=0.5
)
run = ft.train(algo, data, steps=1_000)
histories = rng.choice([-1.0, 1.0], (100, 4, 1))
recalled = np.mean(run.policy(histories) == (histories[:, 0, 0] > 0))
print(f"Recalled the signal in {recalled:.0%} of new histories")
