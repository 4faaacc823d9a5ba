"""Pytrees as named arrays. An array's name is its path through the tree."""

import enum
from collections.abc import Mapping
from typing import TypeVar

import jax
import numpy as np
from jaxtyping import PyTree

from fulltilt.core.errors import InputError
from fulltilt.system.files import Arrays

Tree = TypeVar("Tree")


class Unnamed(enum.Enum):
    """The key of a wrapper's only child, where wrapping is not to change the arrays' names."""

    KEY = enum.auto()


def name_of(prefix: str, path: jax.tree_util.KeyPath) -> str:
    path = tuple(key for key in path if key is not Unnamed.KEY)
    return f"{prefix}.{jax.tree_util.keystr(path, simple=True, separator='.')}".strip(".")


def to_arrays(tree: PyTree, prefix: str = "") -> Arrays:
    """A pytree's leaves by name. On a CPU they are views: drop them before donating the tree."""
    return {
        name_of(prefix, path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(tree)
    }


def from_arrays(shapes: Tree, arrays: Mapping[str, np.ndarray], prefix: str = "") -> Tree:
    """The inverse of `to_arrays`, for a tree with the structure and the leaves of `shapes`."""

    def find(path: jax.tree_util.KeyPath, shape: jax.ShapeDtypeStruct) -> np.ndarray:
        array = arrays.get(name_of(prefix, path))
        if array is None or (array.shape, array.dtype) != (shape.shape, shape.dtype):
            raise InputError(
                f"The saved run has no array {name_of(prefix, path)!r} of shape {shape.shape}. "
                "Load it with the algorithm and the settings that it was trained with."
            )
        return array

    return jax.tree.map_with_path(find, shapes)


def with_prefix(arrays: Mapping[str, np.ndarray], prefix: str) -> Arrays:
    """The arrays whose names begin so, by the rest of their names."""
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}


def size_in_bytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
