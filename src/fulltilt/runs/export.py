"""A policy as an ONNX model, with its scalers inside."""

import functools
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from fulltilt import __version__
from fulltilt.core.actions import ActionSpec
from fulltilt.core.errors import InputError
from fulltilt.core.spaces import Part
from fulltilt.deploy.policy import Policy
from fulltilt.runs.run import Run, as_run
from fulltilt.system import files
from fulltilt.system.extras import install_command

if TYPE_CHECKING:
    from fulltilt.deploy.to_onnx import Graph

_INVALID_INPUT = "the observation is NaN, infinite or out of range"


def export(run: Run | str | os.PathLike[str], out: str | os.PathLike[str]) -> None:
    """The model maps a batch of raw observations to the actions that `run.policy` gives.

    Like `run.policy`, it fails on an observation that is NaN, infinite or out of range.
    """
    out = Path(out).expanduser()
    if out.suffix.lower() != ".onnx":
        raise InputError(f"Cannot export to {out}. End its name with .onnx.")
    try:
        import onnx
    except ImportError as error:
        raise InputError(f"Export needs ONNX. Install it: {install_command('onnx')}") from error
    policy = as_run(run).policy
    policy.require_no_memory("Only a feed-forward policy can be exported.")
    model = _graph(policy).model(producer_name="fulltilt", producer_version=__version__)
    seen, taken = policy.task.observations, policy.task.actions
    facts = {
        "observation_columns": seen.feature_names if seen.columns else [],
        "action_columns": taken.columns,
        "action_labels": taken.labels,
        "history": policy.history,
    }
    onnx.helper.set_model_props(model, {name: json.dumps(value) for name, value in facts.items()})
    onnx.checker.check_model(model, full_check=True)
    with files.replacing(out) as temporary:
        temporary.write_bytes(model.SerializeToString())


def _graph(policy: Policy) -> "Graph":
    from fulltilt.deploy.to_onnx import BATCH, Graph

    parts, spec = policy.task.observations.parts, policy.task.actions
    steps = (policy.history,) * (policy.history > 1)

    def act(*arrays: Any) -> Any:
        pairs = zip(arrays, parts, strict=True)
        window = tuple(x.reshape(BATCH, policy.history, *part.shape) for x, part in pairs)
        action = policy.decide(policy.weights, window)
        return action.reshape(BATCH, *spec.shape) if spec.labels else spec.to_env(action)

    graph, inputs, faults = Graph(), [], []
    names = [".".join(["observation", *map(str, part.path)]) for part in parts]
    for part, name in zip(parts, names, strict=True):
        if names.count(name) > 1:
            raise InputError(
                f"Two parts of the observation would both be the input {name!r}. Rename the key "
                "that has a dot in it."
            )
        shape = jax.ShapeDtypeStruct((BATCH, *steps, *part.shape), part.dtype)
        inputs.append(graph.input(name, shape, np.int64 if part.kind == "discrete" else part.dtype))
        faults += _invalid_counts(graph, name, part)
    action, dtype = graph.call(act, inputs), np.float32 if spec.kind == "continuous" else np.int64
    # The check comes before the labels, because ONNX Runtime gathers rows of text wrongly.
    action = _failing_if_any(graph, faults, action)
    graph.output("action", *_labelled(graph, action, spec, dtype), spec.shape)
    return graph


def _invalid_counts(graph: "Graph", name: str, part: Part) -> list[str]:
    """A scalar that counts the input's values that `run.policy` refuses, if there can be any."""
    node = graph.node
    if part.kind == "real":
        invalid = node("Or", node("IsNaN", name), node("IsInf", name))
    elif part.kind == "discrete":
        low = np.array(part.starts, np.int64).reshape(part.shape)
        end = np.asarray(low + np.reshape(part.sizes, part.shape))
        invalid = node("Or", node("Less", name, low), node("GreaterOrEqual", name, end))
    else:
        return []
    return [node("ReduceSum", graph.cast(invalid, np.int64), keepdims=0)]


def _failing_if_any(graph: "Graph", counts: list[str], action: str) -> str:
    """The action, unless a count is above 0.

    ONNX has no assertion, but an index out of range is an error by its specification. The runtime
    prints the name of the node that failed, so that name says what is wrong.
    """
    if not counts:
        return action
    total = functools.reduce(lambda a, b: graph.node("Add", a, b), counts)
    return graph.node("Gather", graph.node("Unsqueeze", action, [0]), total, label=_INVALID_INPUT)


def _labelled(graph: "Graph", action: str, spec: ActionSpec, dtype: Any) -> tuple[str, Any]:
    action = graph.cast(action, dtype)
    if not spec.labels:
        return action, dtype
    labels = [label for names in spec.labels for label in names]
    table = np.array(list(map(str, labels)), object) if spec.has_text else np.array(labels)
    offsets = np.cumsum([0, *spec.counts[:-1]]).reshape(spec.shape)
    return graph.node("Gather", table, graph.node("Add", action, offsets)), table.dtype
