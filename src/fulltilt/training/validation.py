"""An algorithm's own metrics on episodes that it does not learn from."""

import jax
import jax.numpy as jnp
from jax import Device
from jax.sharding import Sharding
from jaxtyping import PyTree

from fulltilt.core.plan import BELLMAN_SCALE, PRIORITY, Metrics
from fulltilt.data.dataset import Dataset
from fulltilt.engine import dataset_buffer
from fulltilt.engine.program import Program
from fulltilt.system import backend

PREFIX = "validation_"
_BATCHES = 32


class Validator:
    """Runs each update on the same held-out batches every time, and keeps only its metrics."""

    def __init__(self, program: Program, device: Device | Sharding, data: Dataset) -> None:
        chunks = dataset_buffer.BatchChunks(
            program, dataset_buffer.buffer_of(data, program), _BATCHES
        )
        self._program, self._batches = program, jax.device_put(chunks(0, 0), device)
        self._compiled = backend.compile_for(
            device,
            self._metrics,
            program.coefficients,
            program.state_shapes,
            chunks.shapes,
            gpu=program.gpu,
        )

    def __call__(self, state: PyTree) -> dict[str, float]:
        metrics = self._compiled(self._program.coefficients, state, self._batches)
        return {PREFIX + name: float(value) for name, value in metrics.items()}

    def _metrics(self, coefficients: Metrics, state: PyTree, chunk: list[PyTree]) -> Metrics:
        program = self._program.with_coefficients(coefficients)

        def metrics_of(batches: list[PyTree]) -> Metrics:
            metrics: Metrics = {}
            for index, batch in enumerate(batches):
                metrics |= program.update(index, state, batch, jnp.uint32(0), 0)[1]
            return {name: value for name, value in metrics.items() if name != PRIORITY}

        return pooled(jax.lax.map(metrics_of, chunk))


def pooled(by_batch: Metrics) -> Metrics:
    """The mean of each metric over the batches.

    The Bellman error is a ratio, so it is the total error over the total scale. A plain mean would
    count a batch that holds no reward as much as one that holds them all.
    """
    means = {name: jnp.mean(values) for name, values in by_batch.items() if name != BELLMAN_SCALE}
    if BELLMAN_SCALE in by_batch:
        scale = by_batch[BELLMAN_SCALE]
        means["bellman_error"] = jnp.average(by_batch["bellman_error"], weights=scale)
    return means
