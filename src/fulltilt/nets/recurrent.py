"""Features of a step, with or without a memory of the steps before it."""

import itertools
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from fulltilt.core.actions import ActionSpec
from fulltilt.core.experience import Rollout, TimeStep
from fulltilt.nets.activations import relu
from fulltilt.nets.encoders.builder import Builder
from fulltilt.nets.mlp import Layer, dense
from fulltilt.nets.products import product


class Cells(NamedTuple):
    output: Float[Array, "batch width"]
    cell: Float[Array, "batch width"]

    @classmethod
    def empty(cls, count: int, width: int) -> Self:
        return cls(jnp.zeros((count, width)), jnp.zeros((count, width)))


class LSTM(eqx.Module):
    """Hochreiter and Schmidhuber (1997). The forget gate starts open."""

    inputs: Layer
    recurrent: Array

    @classmethod
    def of(cls, key: PRNGKeyArray, inputs: int, width: int) -> Self:
        first, second = jax.random.split(key)
        weight = jax.nn.initializers.glorot_uniform()(first, (inputs, 4 * width))
        bias = jnp.zeros((4, width)).at[1].set(1).ravel()
        return cls(Layer(weight, bias), dense(second, width, 4 * width, 1.0).weight)

    def drive(self, x: Array) -> Array:
        """The input's part of the gates. A whole unroll's is one product."""
        return self.inputs(x)

    def __call__(self, memory: Cells, drive: Array) -> tuple[Array, Cells]:
        gates = drive + product(memory.output, self.recurrent)
        write, keep, new, read = jnp.split(gates, 4, axis=-1)
        cell = jax.nn.sigmoid(keep) * memory.cell + jax.nn.sigmoid(write) * jnp.tanh(new)
        output = jax.nn.sigmoid(read) * jnp.tanh(cell)
        return output, Cells(output, cell)


class Trunk(eqx.Module):
    """A torso, dense layers and a recurrent core, each of which may be absent."""

    torso: Any
    layers: tuple[Layer, ...]
    core: Any
    actions: ActionSpec = eqx.field(static=True)
    # Whether the core's input is passed on beside its output.
    bypass: bool = eqx.field(static=True)
    size: int = eqx.field(static=True)

    def __init__(
        self, build: Builder, memory_size: int, key: PRNGKeyArray, *, bypass: bool = False
    ) -> None:
        self.torso, size = build.features(key)
        self.actions, self.bypass = build.task.actions, bypass
        widths = (size, *build.hidden)
        keys, shapes = jax.random.split(key, len(widths)), itertools.pairwise(widths)
        self.layers = tuple(dense(keys[i], *shape, 2**0.5) for i, shape in enumerate(shapes))
        inputs = widths[-1] + 1 + self.actions.width
        self.core = LSTM.of(keys[-1], inputs, memory_size) if memory_size else None
        self.size = memory_size + (widths[-1] if bypass or not memory_size else 0)

    def __call__(self, memory: Any, step: TimeStep) -> tuple[Float[Array, "batch size"], Any]:
        features = self.perceive(step.observation)
        if self.core is None:
            return features, memory
        output, memory = self._remember(memory, self._drive(features, step), step.first)
        return self._joined(features, output), memory

    def perceive(self, observation: Array) -> Array:
        x = observation if self.torso is None else self.torso(observation)
        for layer in self.layers:
            x = relu(layer(x))
        return x

    def unroll(self, memory: Any, steps: TimeStep) -> tuple[Float[Array, "time batch size"], Any]:
        """The features of each step, and the memory after it."""
        length, count = steps.first.shape

        def in_time(rows: Array) -> Array:
            return rows.reshape(count, length, *rows.shape[1:]).swapaxes(0, 1)

        # With the batch outermost, each device's rows stay together.
        rows = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:]), steps)
        features = self.perceive(rows.observation)
        if self.core is None:
            return in_time(features), ()

        def later(memory: Any, row: tuple[Array, Array]) -> Any:
            output, memory = self._remember(memory, *row)
            return memory, (output, memory)

        drives = in_time(self._drive(features, rows))
        outputs, memories = jax.lax.scan(later, memory, (drives, steps.first))[1]
        return self._joined(in_time(features), outputs), memories

    def following(self, rollout: Rollout, features: Array, memories: Any) -> Array:
        """The features of what each step led to, from what `unroll` gave. They have no gradient.

        Most are the next row's. Only the last row, and one that a time limit cut, need a pass.
        """
        trunk, features, memories = jax.lax.stop_gradient((self, features, memories))
        steps, cut = rollout.next_step(), rollout.truncated.at[-1].set(True)

        def of(row: Any) -> Array:
            step, memory, cut, known = row
            passed = lambda: jnp.where(cut[:, None], trunk(memory, step)[0], known)  # noqa: E731
            return jax.lax.cond(cut.any(), passed, lambda: known)

        return jax.lax.map(of, (steps, memories, cut, jnp.roll(features, -1, 0)))

    def _drive(self, features: Array, step: TimeStep) -> Array:
        action, reward = step.last_action, jnp.clip(step.last_reward, -1, 1)[:, None]
        if self.actions.kind == "continuous":
            taken = [jnp.clip(action, -1, 1)]
        else:
            columns = jnp.split(action.reshape(len(action), -1), self.actions.size, axis=1)
            pairs = zip(columns, self.actions.counts, strict=True)
            taken = [(x == jnp.arange(n)[None]).astype(float) for x, n in pairs]
        return self.core.drive(jnp.concatenate([features, reward, *taken], axis=-1))

    def _remember(self, memory: Any, drive: Array, first: Array) -> tuple[Array, Any]:
        return self.core(jax.tree.map(lambda x: jnp.where(first[:, None], 0, x), memory), drive)

    def _joined(self, features: Array, output: Array) -> Array:
        return jnp.concatenate([features, output], axis=-1) if self.bypass else output
