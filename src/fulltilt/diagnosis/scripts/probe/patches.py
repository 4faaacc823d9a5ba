"""Changing libraries as the script imports them: to count and to locate, and to try remedies."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from . import counters, facts

# The vector environments that step their copies in the script's process, and in workers.
VECTOR_ENVS = {
    "stable_baselines3.common.vec_env": ("DummyVecEnv", "SubprocVecEnv"),
    "gymnasium.vector": ("SyncVectorEnv", "AsyncVectorEnv"),
    "gym.vector": ("SyncVectorEnv", "AsyncVectorEnv"),
    "tianshou.env": ("DummyVectorEnv", "SubprocVectorEnv"),
}


class _AfterImport:
    """A finder that leaves the finding to the others, and calls a function after the import."""

    def __init__(self, actions: dict[str, Callable[[ModuleType], None]]) -> None:
        self._actions, self._finding = actions, set[str]()

    def find_spec(self, name: str, *_: object) -> Any:
        if name not in self._actions or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if spec is None or spec.loader is None:
            return spec
        usual = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            usual(module)
            if module.__name__ == name:
                # Another version of the library may lack what is patched, and must still run.
                with contextlib.suppress(Exception):
                    self._actions[name](module)

        spec.loader.exec_module = exec_module
        return spec


def install(vector_env: str | None) -> None:
    """`vector_env` names a class of vector environment to use in the place of the other kind."""
    actions: dict[str, Callable[[ModuleType], None]] = {"torch": _patch_torch}
    for name in VECTOR_ENVS:
        actions[name] = functools.partial(_patch_vector_envs, vector_env)
    sys.meta_path.insert(0, _AfterImport(actions))


def _patch_torch(torch: Any) -> None:
    for kind in (torch.optim.Adam, torch.optim.AdamW):
        _watch_adam(kind)
    optimisers = importlib.import_module("torch.optim.optimizer")
    optimisers.register_optimizer_step_post_hook(counters.count_update)


def _watch_adam(kind: Any) -> None:
    usual = kind.__init__

    @functools.wraps(usual)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        _note("optimiser", type(self).__name__, fused=bool(kwargs.get("fused")))
        usual(self, *args, **kwargs)

    kind.__init__ = init


def _patch_vector_envs(wanted: str | None, module: Any) -> None:
    names = VECTOR_ENVS[module.__name__]
    kinds = [getattr(module, name) for name in names]
    for kind, other in (kinds, kinds[::-1]):
        _watch_vector_env(kind, other, swap=wanted == other.__name__)


def _watch_vector_env(kind: Any, other: Any, *, swap: bool) -> None:
    def new(cls: type, env_fns: Any = (), *args: Any, **kwargs: Any) -> Any:
        copies = len(env_fns) if isinstance(env_fns, (list, tuple)) else 0
        # The first that has several copies is taken to be the training one.
        if cls is not kind or copies < 2 or "vector_env" in facts.made:
            return object.__new__(cls)
        _note("vector_env", kind.__name__, other=other.__name__, copies=copies)
        if not swap:
            return object.__new__(cls)
        for name in ("start_method", "context", "shared_memory", "daemon"):
            kwargs.pop(name, None)
        # Any other method would run a script with no `__main__` guard again in each worker.
        kwargs.update({"start_method": "fork"} if other.__name__ == "SubprocVecEnv" else {})
        return other(env_fns, **kwargs)

    kind.__new__ = staticmethod(new)


def _note(what: str, name: str, **details: Any) -> None:
    """Records the first time that the script makes something, with its own line that led there."""
    frame: FrameType | None = sys._getframe(2)
    direct = frame is not None and facts.is_own(frame.f_code.co_filename)
    while frame is not None and not facts.is_own(frame.f_code.co_filename):
        frame = frame.f_back
    where = frame and f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"  # noqa: PTH119
    facts.made.setdefault(what, {"name": name, "line": where, "direct": direct, **details})
