"""Reading an algorithm's settings, under its own library's names."""

from __future__ import annotations

import contextlib
from types import FrameType
from typing import Any

_BASE_CLASSES = {"BaseAlgorithm": "stable_baselines3", "LearnableBase": "d3rlpy"}


def library_of(value: object) -> str | None:
    for kind in type(value).__mro__:
        if _BASE_CLASSES.get(kind.__name__) == (library := kind.__module__.partition(".")[0]):
            return library
    return None


def of(model: Any, frames: list[FrameType]) -> dict[str, Any]:
    library = library_of(model)
    read = _of_d3rlpy if library == "d3rlpy" else _of_stable_baselines3
    return {"library": library, "algorithm": type(model).__name__, **read(model, frames)}


def _numbers(values: dict[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in values.items() if type(x) in (bool, int, float, str)}


def _of_stable_baselines3(model: Any, _: list[FrameType]) -> dict[str, Any]:
    values, scheduled = _numbers(vars(model)), []
    for name in ("learning_rate", "clip_range"):
        # A schedule is given the fraction of the run that is left.
        if callable(schedule := getattr(model, name, None)):
            values[name] = float(schedule(1.0))
            scheduled += [name] if schedule(0.5) != values[name] else []
    if frequency := getattr(model, "train_freq", None):
        values["train_freq"] = frequency.frequency if frequency.unit.value == "step" else None
    widths = getattr(model.policy, "net_arch", None)
    widths = widths.get("pi") if isinstance(widths, dict) else widths
    activation = getattr(getattr(model.policy, "activation_fn", None), "__name__", "")
    wrappers, env = list[str](), model.env
    while hasattr(env, "venv"):
        wrappers, env = [*wrappers, type(env).__name__], env.venv
    env_id = None
    # Asking a worker process would disturb the script's own messages to it.
    with contextlib.suppress(KeyError, AttributeError):
        env_id = vars(env)["envs"][0].unwrapped.spec.id
    return {
        "values": values,
        "scheduled": scheduled,
        "hidden": widths and list(map(int, widths)),
        "activation": activation.lower(),
        "wrappers": wrappers,
        "env": env_id,
        "steps": int(model._total_timesteps),
    }


def _of_d3rlpy(model: Any, frames: list[FrameType]) -> dict[str, Any]:
    config = vars(model.config)
    fitting = next(x.f_locals for x in frames if x.f_code.co_name == "fitter")
    encoder = config.get("actor_encoder_factory") or config.get("encoder_factory")
    widths = getattr(encoder, "hidden_units", None)
    return {
        "values": _numbers(config),
        "hidden": widths and list(map(int, widths)),
        "scalers": [name for name in config if name.endswith("_scaler") and config[name]],
        "observation_shape": list(model.observation_shape),
        "action_size": int(model.action_size),
        "steps": int(fitting["n_steps"]),
    }
