"""Every random key of a run."""

import enum

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray


class Stream(enum.IntEnum):
    """What a key is for."""

    INIT, ACT, START, STEP, RESET = range(5)
    # From here on, each stage has two.
    STAGES = 5


def key_for(seed: ArrayLike, stream: int, counter: ArrayLike = 0) -> PRNGKeyArray:
    """The key of one stream at one counter. None comes from another, so a run can be cut anywhere.

    Philox is built to give unrelated numbers for any two keys, so the counters need no hashing.
    Unlike JAX's default generator, it compiles to straight code on a CPU.
    """
    spaced = np.uint32(stream * 0x9E3779B9 % 2**32)
    words = jnp.stack([seed + spaced, jnp.asarray(counter, jnp.uint32)])
    return jax.random.wrap_key_data(words, impl="philox4x32")


def sampling_key(seed: ArrayLike, stage: int, counter: ArrayLike) -> PRNGKeyArray:
    return key_for(seed, Stream.STAGES + 2 * stage, counter)


def update_key(seed: ArrayLike, stage: int, counter: ArrayLike) -> PRNGKeyArray:
    return key_for(seed, Stream.STAGES + 2 * stage + 1, counter)
