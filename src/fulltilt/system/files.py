"""Atomic writes, and files of plain arrays and JSON. Nothing is ever pickled."""

import contextlib
import csv
import json
import os
import shutil
import textwrap
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from fulltilt.core.errors import MALFORMED, InputError

Arrays = dict[str, np.ndarray]

RESTORE = "Restore it from a copy of the run."
SCRATCH = ".scratch"


class DamageError(InputError):
    """A file is missing or corrupt, so trying again cannot help."""


class Deferred:
    """Stands in `Arrays` for an array that `np.asarray` reads each time that it is wanted.

    A checkpoint's replay may be larger than the memory, so its segments are handled one by one.
    """

    def __init__(self, read: Callable[[], np.ndarray]) -> None:
        self._read = read

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._read(), dtype)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write into a message that names the file."""
    try:
        yield
    except (OSError, safetensors.SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot write {path}: {reason}. Free some space or choose a folder that can be "
            "written. What was saved before is unharmed."
        ) from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a temporary path, which takes the place of `path` only once it is whole on disk."""
    temporary = path.with_name(f".{path.name}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def reading(path: Path, remedy: str = RESTORE) -> Iterator[None]:
    """Turn a failure to make sense of a file into a message that names it."""
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError:
        raise DamageError(f"{path} is missing. {remedy}") from None
    except (OSError, MemoryError) as error:
        reason = getattr(error, "strerror", None) or str(error) or "there is too little memory"
        raise InputError(f"Cannot read {path}: {reason}. Put that right, and try again.") from error
    except (*MALFORMED, csv.Error, safetensors.SafetensorError) as error:
        reason = textwrap.shorten(str(error), 200) or type(error).__name__
        raise DamageError(f"{path} is damaged or is not fulltilt's ({reason}). {remedy}") from error


def write_json(path: Path, data: Mapping[str, object]) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(data, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def read_json(path: Path, remedy: str = RESTORE) -> dict[str, Any]:
    with reading(path, remedy):
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))


def write_arrays(path: Path, arrays: Arrays, metadata: Mapping[str, object]) -> None:
    """Atomically writes a safetensors file with checksums, and `metadata` as JSON."""
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    text = json.dumps(metadata)
    header = {"facts": text, "crc32": _checksum(arrays, text), "layout": _layout(arrays)}
    # safetensors first writes under a random name. In this folder, what a kill left is found again.
    scratch = path.with_name(f".{path.name}{SCRATCH}")
    with replacing(path) as temporary:
        scratch.mkdir(exist_ok=True)
        try:
            safetensors.numpy.save_file(arrays, scratch / path.name, header)
            (scratch / path.name).rename(temporary)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def read_arrays(path: Path, remedy: str = RESTORE) -> tuple[Arrays, dict[str, Any]]:
    """The arrays and the metadata that `write_arrays` wrote, after checking their checksums."""
    with reading(path, remedy), safetensors.safe_open(path, "numpy") as file:
        names, header = file.keys(), file.metadata()
        arrays = {name: file.get_tensor(name) for name in names}
        if _checksum(arrays, header["facts"]) != header["crc32"]:
            raise ValueError("its checksum is wrong")
        # Older files have no such sum.
        if header.get("layout") not in (None, _layout(arrays)):
            raise ValueError("the names or the shapes of its arrays have changed")
        return arrays, json.loads(header["facts"])


def read_metadata(path: Path) -> dict[str, Any]:
    """The metadata that `write_arrays` wrote, without reading the arrays."""
    with reading(path), safetensors.safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["facts"])


def _checksum(arrays: Arrays, text: str) -> str:
    checksum = zlib.crc32(text.encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, checksum)
    return f"{checksum:08x}"


def _layout(arrays: Arrays) -> str:
    """A checksum of the arrays' names, dtypes and shapes."""
    described = sorted((name, array.dtype.name, array.shape) for name, array in arrays.items())
    return f"{zlib.crc32(json.dumps(described).encode()):08x}"
