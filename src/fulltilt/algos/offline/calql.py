"""Calibrated Q-learning (Nakamoto et al., 2023, arXiv:2303.05479)."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array

from fulltilt.algos.offline.cql import CQL
from fulltilt.core.experience import Transitions


@dataclass(frozen=True, kw_only=True)
class CalQL(CQL):
    """CQL that pushes no value below the log's own return: to fine-tune, for continuous actions."""

    action_kinds = ("continuous",)
    reads = ("return_to_go",)

    def calibrate(self, q: Array, batch: Transitions) -> Array:
        return jnp.maximum(q, batch.return_to_go[None, None])
