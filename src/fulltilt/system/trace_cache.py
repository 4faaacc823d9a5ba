"""Keeping what tracing found between runs, so that a run like an earlier one traces little.

JAX's own cache is keyed by the traced program, so it saves only the compiling. Entries here are
keyed by an `identity`: text from the caller, which must hold all that the traced code depends on
apart from fulltilt's source, the libraries' versions and JAX's configuration. None means that
nothing can stand for the code, as with a user's own, and it is then traced every time.
"""

import functools
import hashlib
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import jax
import psutil
from jax import export
from jaxtyping import Array, PyTree

from fulltilt.system import cache, jax_internals
from fulltilt.system.target import compiling_for_gpu

Value = TypeVar("Value")

_FOLDER_BYTES = 200_000_000
_LIBRARIES = ("jax", "jaxlib", "equinox", "optax", "numpy")
# The names under which `kernels/library.py` registers the native kernels.
_KERNEL_TARGETS = ("fulltilt-avx2", "fulltilt-avx512", "fulltilt-avx512-bf16")


def remembered(identity: str | None, compute: Callable[[], Value]) -> Value:
    """What `compute` gave before, or else gives now. It must be made of lists, text and numbers."""
    return json.loads(_stored(_path(identity), lambda: json.dumps(compute()).encode()))


def traced_once(
    identity: str | None,
    function: Callable,
    shapes: Sequence[PyTree],
    like: PyTree,
    device: jax.Device,
) -> Callable:
    """A function that computes the same, from a stored trace if `identity` has one.

    Args:
        identity: Stands for `function`.
        function: It is traced only if nothing is stored.
        shapes: The shapes of its arguments.
        like: A pytree with the structure of its result, which the file does not hold.
        device: Where it will run.
    """
    leaves, structure = jax.tree.flatten(shapes)
    names = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(shapes)]
    platform = jax_internals.lowering_platform(device)
    path = _path(identity and repr((identity, names, leaves, platform, compiling_for_gpu())))
    if path is None:
        return function

    def flat(*arrays: Array) -> list[Array]:
        result = function(*jax.tree.unflatten(structure, arrays))
        return jax.tree.leaves(jax.tree.map(lambda _, array: array, like, result))

    def trace() -> bytes:
        # These calls need not be stable between versions, since the key holds the versions.
        allowed = [export.DisabledSafetyCheck.custom_call(name) for name in _KERNEL_TARGETS]
        exporter = export.export(jax.jit(flat), platforms=[platform], disabled_checks=allowed)
        return bytes(exporter(*leaves).serialize())

    exported = export.deserialize(bytearray(_stored(path, trace)))

    @functools.wraps(function)
    def stored(*arguments: PyTree) -> PyTree:
        return jax.tree.unflatten(
            jax.tree.structure(like), exported.call(*jax.tree.leaves(arguments))
        )

    return stored


def _stored(path: Path | None, make: Callable[[], bytes]) -> bytes:
    content = cache.read(path) if path else None
    if content is None:
        content = make()
        if path and cache.write(path, content):
            _trim_once(path.parent)
    return content


@functools.cache
def _trim_once(folder: Path) -> None:
    cache.trim(folder, _FOLDER_BYTES)


def _path(identity: str | None) -> Path | None:
    if identity is None or _source_files() is None or (home := cache.private_cache()) is None:
        return None
    versions = [getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES]
    key = repr((identity, _source_files(), versions, sorted(jax.config.values.items())))
    return home / "traced" / hashlib.sha256(key.encode()).hexdigest()[:32]


@functools.cache
def _source_files() -> str | None:
    """A digest of the sizes and times of fulltilt's files, so that an edit leaves no stale trace.

    It is None if one has changed since this process began, which may then hold the older code.
    """
    files = sorted(
        (str(path), (status := path.stat()).st_size, status.st_mtime)
        for folder, _, names in os.walk(Path(__file__).parents[1])
        for path in (Path(folder, name) for name in names if name.endswith(".py"))
    )
    if not files or max(modified for *_, modified in files) > psutil.Process().create_time():
        return None
    return hashlib.sha256(repr(files).encode()).hexdigest()
