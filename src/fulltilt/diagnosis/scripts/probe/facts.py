"""What the script's objects say: how far it has got, how large its replay is, and its settings."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import re
import sys
import time
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from . import counters, progress, settings

_BUFFER = re.compile(r"Buffer|Replay|Memory|Experience|Storage")
_STANDARD_LIBRARY = os.path.dirname(os.__file__)  # noqa: PTH120
# The names under which buffers keep how many items they hold, and how many they can.
_HELD = ("pos", "_size", "size", "ptr", "_transition_count", "transition_count")
_CAPACITY = ("buffer_size", "maxsize", "max_size", "capacity", "_limit")

_buffers: list[Callable[[], Any]] = []
_models: list[Callable[[], Any]] = []
# By what was made, such as "optimiser": its class, and the script's line that made it.
made: dict[str, dict[str, Any]] = {}


def owner(frame: FrameType) -> Any:
    """The `self` of a method's frame, or None."""
    is_method = frame.f_code.co_argcount and frame.f_code.co_varnames[0] == "self"
    return frame.f_locals.get("self") if is_method else None


def class_names(value: object) -> list[str]:
    return [f"{kind.__module__}.{kind.__name__}" for kind in type(value).__mro__[:-1]]


def is_environment(value: object) -> bool:
    """Whatever has `step` and `reset`, unless its name says that it is something else."""
    kind, others = type(value), r"Optimi[sz]er|Schedul|Agent|Noise|Collector|Trainer|Buffer|Policy"
    has_both = all(callable(getattr(kind, name, None)) for name in ("step", "reset"))
    is_named_so = any(x.__name__.endswith("Env") for x in kind.__mro__)
    return has_both and (is_named_so or not re.search(others, kind.__name__))


@functools.cache
def is_own(file: str) -> bool:
    """Whether a file is the user's, and not an installed library's."""
    is_installed = "-packages" in file or file.startswith(_STANDARD_LIBRARY + os.sep)
    return not (is_installed or file.startswith("<") or "_fulltilt_probe" in file)


def absolute(file: str) -> str:
    return file if file.startswith("<") else os.path.abspath(file)  # noqa: PTH100


def notice(value: Any) -> None:
    """Remembers an object whose method has been seen, without keeping it alive."""
    with contextlib.suppress(TypeError):
        if settings.library_of(value) and not any(known() is value for known in _models):
            _models.append(weakref.ref(value))
            if type(value).__module__.startswith("sbx."):
                counters.self_counting.append(value)
            notice(getattr(value, "replay_buffer", None))
        if _BUFFER.search(type(value).__name__) and not any(x() is value for x in _buffers):
            _buffers.append(weakref.ref(value))


def gather(frames: list[FrameType]) -> dict[str, Any]:
    """Each fact that can be read. Libraries change, so any may be missing."""
    readers: dict[str, Callable[[], Any]] = {
        "clocks": _clocks,
        "progress": lambda: progress.fraction_done(frames, is_own),
        "replay": _largest_replay,
        "settings": lambda: settings.of(next(filter(None, (x() for x in _models[::-1]))), frames),
        "torch": _torch,
        "has_jax": lambda: "jax" in sys.modules,
        "made": lambda: dict(made),
        "temporary_folder": lambda: (
            sys.modules["multiprocessing"].current_process()._config["tempdir"]
        ),
    }
    found = {}
    for name, read in readers.items():
        with contextlib.suppress(Exception):
            found[name] = read()
    return {name: value for name, value in found.items() if value is not None}


def _clocks() -> dict[str, float]:
    """The process's seconds on a core, and on Linux its main thread's on one and queued for one."""
    clocks = {"process": time.process_time()}
    with contextlib.suppress(OSError), open(f"/proc/{os.getpid()}/schedstat") as file:  # noqa: PTH123
        running, queued = file.read().split()[:2]
        clocks.update(running=int(running) / 1e9, queued=int(queued) / 1e9)
    return clocks


def _torch() -> dict[str, Any]:
    torch = sys.modules["torch"]
    # Asking while it is being imported could start its threads before the script has set them.
    if torch.__spec__._initializing:  # type: ignore[union-attr]
        raise ImportError
    return {
        "threads": torch.get_num_threads(),
        "uses_gpu": torch.cuda.is_initialized(),
        "validates": torch.distributions.Distribution._validate_args,
    }


def _largest_replay() -> dict[str, Any] | None:
    alive = [value for value in (known() for known in _buffers) if value is not None]
    found = [
        {"name": type(x).__name__, "bytes": _array_bytes(vars(x)), "filled": _filled(x)}
        for x in alive
    ]
    return max(found, key=lambda x: (x["bytes"], x["filled"] is not None), default=None)


def _array_bytes(value: Any, depth: int = 3) -> int:
    """The full size of the arrays in an object. Untouched pages take no memory until it fills."""
    if isinstance(
        getattr(type(value), "nbytes", None), (property, type(type.__dict__["__name__"]))
    ):
        return int(value.nbytes)
    # Tianshou keeps its arrays in a `Batch`.
    inner = vars(value) if type(value).__name__ == "Batch" else value
    if depth and isinstance(inner, dict):
        return sum(_array_bytes(item, depth - 1) for item in list(inner.values()))
    return 0


def _filled(buffer: Any) -> float | None:
    own = vars(buffer)
    for value in list(own.values()):
        if isinstance(value, collections.deque) and value.maxlen:
            return len(value) / value.maxlen
    if own.get("full") is True:
        return 1.0
    held, capacity = (
        next((own[name] for name in names if type(own.get(name)) is int), None)
        for names in (_HELD, _CAPACITY)
    )
    held = len(buffer) if hasattr(type(buffer), "__len__") else held
    return min(1.0, held / capacity) if held is not None and capacity else None
