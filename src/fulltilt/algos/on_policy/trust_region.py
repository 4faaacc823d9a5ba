"""A natural-gradient step under a limit on the divergence (Schulman et al., 2015)."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from fulltilt.extend import while_loop

Weights = TypeVar("Weights")

# The norm of the residual at which conjugate gradient stops.
_TOLERANCE = 1e-5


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


class _Solver(NamedTuple):
    x: Array
    residual: Array
    squared_residual: Array
    direction: Array
    steps: Array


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


def conjugate_gradient(multiply: Callable[[Array], Array], b: Array, iterations: int) -> Array:
    """An approximate x with `multiply(x) == b`. It stops early once the residual is negligible."""

    def goes_on(last: _Solver) -> Array:
        return (last.steps < iterations) & (last.squared_residual > _TOLERANCE**2)

    def step(last: _Solver) -> _Solver:
        product = multiply(last.direction)
        size = last.squared_residual / (last.direction @ product)
        residual = last.residual - size * product
        squared = residual @ residual
        direction = residual + squared / last.squared_residual * last.direction
        return _Solver(last.x + size * last.direction, residual, squared, direction, last.steps + 1)

    start = _Solver(jnp.zeros_like(b), b, b @ b, b, jnp.int32(0))
    return while_loop(goes_on, step, start, at_most=iterations).x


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

    direction = conjugate_gradient(damped, gradient, region.cg_iterations)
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
    end, search = while_loop(
        lambda last: finite & ~last[1].accepted & (last[1].tries < region.tries),
        attempt,
        (start, LineSearch(jnp.bool(False), finite, zero, zero, zero)),
        at_most=region.tries,
    )
    return unravel(end), search
