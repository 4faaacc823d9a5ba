"""Keeping runs in different threads from stepping the same environment object."""

import contextlib
import threading
from collections.abc import Iterator

import gymnasium as gym
from gymnasium.vector import VectorEnv

from fulltilt.core.errors import InputError
from fulltilt.envs import sharing

_lock = threading.Lock()
# From the `id` of each environment and wrapper in use to the thread that uses it.
_owners: dict[int, int] = {}


@contextlib.contextmanager
def claimed(*sources: object) -> Iterator[None]:
    """Holds the environment objects among `sources`, and all that they wrap, for this thread."""
    objects = [source for source in sources if isinstance(source, gym.Env | VectorEnv)]
    layers, thread = sharing.layers(objects), threading.get_ident()
    with _lock:
        if any(_owners.get(key, thread) != thread for key in layers):
            raise InputError(
                "A run in another thread is stepping this environment object, so each would learn "
                "from the other's steps. Give an id, or a function that makes a new environment."
            )
        new = layers.keys() - _owners.keys()
        _owners.update(dict.fromkeys(new, thread))
    try:
        yield
    finally:
        with _lock:
            for key in new:
                del _owners[key]
