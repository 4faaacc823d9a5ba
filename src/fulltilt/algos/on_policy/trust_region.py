"""A natural-gradient step under a limit on the divergence (Schulman et al., 2015)."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

Weights = TypeVar("Weights")


class Region(NamedTuple):
    """The bound on the KL divergence, and the settings of the solver and the line search."""

    max_kl: float = 0.01
    cg_iterations: int = 10
    damping: float = 1e-5
    tries: int = 15
    shrink: float = 0.8


class LineSearch(NamedTuple):
    accepted: Array
    # Whether the step that was proposed had only finite values.
    finite: Array
    tries: Array
    # These two are 0 where no step was taken.
    kl: Array
    gain: Array


def fisher_vector_product(
    distribution: Callable[[Array], PyTree], at: Array
) -> Callable[[Array], Array]:
    """Multiplies by the Hessian of the mean KL divergence from `distribution(at)`.

    The divergence has no gradient there, so the network's own curvature drops out. The network is
    run once, and each product is one linear pass forward and one back.
    """
    old, jvp = jax.linearize(distribution, at)
    vjp = jax.linear_transpose(jvp, at)
    kl_hessian = jax.linearize(jax.grad(lambda new: old.kl(new).mean()), old)[1]
    return lambda vector: vjp(kl_hessian(jvp(vector)))[0]


def maximise(
    weights: Weights,
    objective: Callable[[Weights], Array],
    distribution: Callable[[Weights], PyTree],
    region: Region,
) -> tuple[Weights, LineSearch]:
    """The longest step tried that raises the objective within the limit. With none, no change."""
    start, unravel = ravel_pytree(weights)
    before, gradient = jax.value_and_grad(lambda x: objective(unravel(x)))(start)
    old, fisher = (
        distribution(weights),
        fisher_vector_product(lambda x: distribution(unravel(x)), start),
    )

    def damped(vector: Array) -> Array:
        return fisher(vector) + region.damping * vector

    direction, _ = jax.scipy.sparse.linalg.cg(
        damped, gradient, tol=0, atol=1e-5, maxiter=region.cg_iterations
    )
    step = direction * jnp.sqrt(2 * region.max_kl / (direction @ damped(direction) + 1e-8))
    finite = jnp.isfinite(gradient).all() & jnp.isfinite(step).all() & jnp.isfinite(before)

    def attempt(last: tuple[Array, LineSearch]) -> tuple[Array, LineSearch]:
        tries = last[1].tries
        moved = start + region.shrink**tries * step
        gain, kl = objective(unravel(moved)) - before, old.kl(distribution(unravel(moved))).mean()
        good = (gain > 0) & (gain < jnp.inf) & (kl <= region.max_kl)
        search = LineSearch(
            good, finite, tries + 1, jnp.where(good, kl, 0), jnp.where(good, gain, 0)
        )
        return jnp.where(good, moved, start), search

    zero = jnp.zeros(())
    end, search = jax.lax.while_loop(
        lambda last: finite & ~last[1].accepted & (last[1].tries < region.tries),
        attempt,
        (start, LineSearch(jnp.bool(False), finite, zero, zero, zero)),
    )
    return unravel(end), search
