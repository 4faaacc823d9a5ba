"""An ensemble's weights, stacked layer by layer, so that a GPU works on all members in one kernel.

Ensembles are saved, and seen by algorithms, as separate networks. Each array that `unstack` gives
remembers where it came from, so stacking those again costs nothing, and XLA drops the slices that
nothing reads. Inside a loop the weights therefore stay stacked.

Joining all of a network's weights in one vector was tried, and launches more kernels: XLA then
copies each matrix out before it multiplies, and no longer fuses a bias into the product.
"""

import re
import weakref
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from fulltilt.system.target import compiling_for_gpu

Net = TypeVar("Net")

# The part of an array's path that says which member it belongs to.
_MEMBER = re.compile(r"\.members\[\d+\]")
# By the id of a slice, for as long as that is alive: the stacked array, and its index there.
_origins: dict[int, tuple[Array, int]] = {}


def stack(arrays: Sequence[Array]) -> Array:
    """`jnp.stack`, or the very array that `unstack` cut these from."""
    origins = [_origins.get(id(array), (None, None)) for array in arrays]
    whole = origins[0][0]
    in_order = all(origin is whole and i == index for i, (origin, index) in enumerate(origins))
    if whole is not None and in_order and len(whole) == len(arrays):
        return whole
    return jnp.stack(arrays)


def unstack(whole: Array) -> list[Array]:
    slices = [whole[index] for index in range(len(whole))]
    for index, array in enumerate(slices):
        _origins[id(array)] = (whole, index)
        weakref.finalize(array, _origins.pop, id(array))
    return slices


def has_ensemble(tree: PyTree) -> bool:
    """Whether `by_layer` would stack any of its arrays, and a GPU would gain from that."""
    return compiling_for_gpu() and any(len(layer) > 1 for layer in layers(tree))


def by_layer(tree: PyTree) -> list[Array]:
    """A tree's arrays, with those that each of an ensemble's `members` has as one."""
    arrays = jax.tree.leaves(tree)
    return [
        stack([arrays[index] for index in layer]) if len(layer) > 1 else arrays[layer[0]]
        for layer in layers(tree)
    ]


def by_member(arrays_by_layer: Sequence[Array], like: Net) -> Net:
    """The inverse of `by_layer`, for a tree with the structure and the shapes of `like`."""
    arrays, structure = jax.tree.flatten(like)
    for stacked, indices in zip(arrays_by_layer, layers(like), strict=True):
        own = unstack(stacked) if len(indices) > 1 else [stacked]
        for index, array in zip(indices, own, strict=True):
            arrays[index] = array
    return jax.tree.unflatten(structure, arrays)


def layers(tree: PyTree) -> list[list[int]]:
    """The indices of the arrays that are stacked together. An encoder's never are."""
    found: dict[object, list[int]] = {}
    for index, (path, array) in enumerate(jax.tree.leaves_with_path(tree)):
        name = jax.tree_util.keystr(path)
        shared, is_member = _MEMBER.subn(".members", name, count=1)
        stacks = is_member and ".torso" not in name
        found.setdefault((shared, array.shape, array.dtype) if stacks else index, []).append(index)
    return list(found.values())
