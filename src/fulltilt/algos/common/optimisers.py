"""From an algorithm's settings to the optimiser of one of its networks."""

from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike

from fulltilt.algos.common.settings import CommonSettings
from fulltilt.extend import Adam, linear_schedule

Optimiser: TypeAlias = Adam | optax.GradientTransformation
Tree = TypeVar("Tree")

# An annealed learning rate stops short of zero, so that a run which is extended still learns.
_FINAL_FRACTION = 0.02


def make_optimiser(
    settings: CommonSettings,
    learning_rate: ArrayLike = 1.0,
    *,
    max_norm: float = 0.0,
    epsilon: float = 1e-8,
    weight_decay: float = 0.0,
) -> Optimiser:
    """The fused Adam, or the user's Optax optimiser. Either comes after any gradient clipping.

    The rate does not matter to `TrainState.of`, so it may be left out there.
    """
    given = settings.optimiser
    if given is None:
        return Adam(
            learning_rate,
            betas=settings.adam_betas,
            epsilon=epsilon,
            weight_decay=weight_decay,
            max_norm=max_norm,
        )
    clipping = optax.clip_by_global_norm(max_norm) if max_norm else optax.identity()
    has_own_rate = isinstance(given, optax.GradientTransformation)
    return optax.chain(clipping, given if has_own_rate else given(jnp.float32(learning_rate)))


def annealing_factor(anneal: bool, elapsed: ArrayLike, length: ArrayLike) -> Array:
    """What the learning rate is multiplied by: 1 throughout, or falling linearly."""
    return linear_schedule(1.0, _FINAL_FRACTION if anneal else 1.0, elapsed, length)


def if_finite(new: Tree, old: Tree) -> tuple[Tree, Array]:
    """`new` if all its values are finite and otherwise `old`, and whether they were."""
    finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(new)]).all()
    return jax.lax.cond(finite, lambda: new, lambda: old), finite
