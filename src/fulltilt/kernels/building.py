"""Compiling the kernels, once for each machine, with the headers of the installed JAX."""

import ctypes
import hashlib
import importlib.metadata
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import filelock
import jax

from fulltilt.core.cache import private_cache
from fulltilt.kernels import instructions

_SOURCES = Path(__file__).with_name("cpp")
_FLAGS = "-std=c++17 -O2 -shared -fPIC -pthread -fvisibility=hidden -ffp-contract=fast -w"
_SECONDS = 300


class BuildError(Exception):
    """Its message names the cause and the remedy."""


def compiler() -> list[str]:
    """As in `make`, CXX may name it."""
    named = shlex.split(os.environ.get("CXX", ""))
    for command in [named] if named else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise BuildError(f"There is no {named[0] if named else 'C++ compiler'}. Install g++.")


def load(name: str, announce: Callable[[], None]) -> ctypes.CDLL:
    """`announce` is called if there will be a wait."""
    flags = [*_FLAGS.split(), *instructions.compiler_flags(name)]
    flags += shlex.split(os.environ.get("FULLTILT_CXXFLAGS", ""))
    sources = [path.read_bytes() for path in sorted(_SOURCES.iterdir())]
    digest = hashlib.sha256(
        repr((sources, flags, importlib.metadata.version("jaxlib"))).encode()
    ).hexdigest()
    try:
        with tempfile.TemporaryDirectory() as spare:
            path = Path(private_cache() or spare, "kernels", f"{name}-{digest[:16]}.so")
            path.parent.mkdir(exist_ok=True)
            with filelock.FileLock(path.with_suffix(".lock")):
                if not path.exists():
                    command = [*compiler(), *flags]
                    announce()
                    _compile(command, path)
            library = ctypes.CDLL(str(path))
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildError(f"They could not be built or loaded: {error}") from error
    library.is_sound.restype = ctypes.c_bool
    if not library.is_sound():
        raise BuildError(
            f"{path} fails its own check. Delete it, and name another compiler in CXX."
        )
    return library


def _compile(command: list[str], path: Path) -> None:
    partial = path.with_suffix(".partial")
    files = [f"-I{jax.ffi.include_dir()}", str(_SOURCES / "library.cc"), "-o", str(partial)]
    done = subprocess.run(
        [*command, *files], capture_output=True, text=True, errors="replace", timeout=_SECONDS
    )
    if done.returncode:
        said = next((x for x in done.stderr.splitlines() if "error" in x), done.stderr.strip())
        raise BuildError(f"{command[0]} failed ({said[-200:]}). Install g++ 11 or newer.")
    with partial.open("rb") as file:
        os.fsync(file.fileno())
    partial.replace(path)
