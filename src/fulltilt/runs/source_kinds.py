"""Telling a dataset from an environment, before either is opened."""

import os
import re

import gymnasium as gym

from fulltilt.data import frames
from fulltilt.data.dataset import Dataset
from fulltilt.data.io.options import MINARI_ID
from fulltilt.envs.adapters import atari
from fulltilt.system import references


def is_data(source: object) -> bool:
    """Whether the source is a dataset or the path of one, and not an environment."""
    if not isinstance(source, str | os.PathLike):
        return isinstance(source, Dataset) or frames.is_table(source)
    is_code = references.is_file(os.fspath(source))
    return not is_code and (not isinstance(source, str) or is_path(source))


def is_path(text: str) -> bool:
    """Whether the text names a dataset, and not an environment."""
    if text in gym.registry or atari.names_a_game(text):
        return False
    # A colon names a module, unless it follows the letter of a Windows drive.
    names_module = ":" in text[2:]
    looks_like_file = re.search(r"^[./~]|\.[A-Za-z]\w*$", text) or os.path.exists(text)  # noqa: PTH110
    is_minari_id = re.fullmatch(MINARI_ID, text) and (
        text.split("/")[0] not in {spec.namespace for spec in gym.registry.values()}
    )
    return bool(is_minari_id or (looks_like_file and not names_module))
