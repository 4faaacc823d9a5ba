"""A policy as an ONNX model, with its scalers inside."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from fulltilt import __version__
from fulltilt.core.actions import ActionSpec
from fulltilt.core.errors import InputError
from fulltilt.core.extras import install_command
from fulltilt.runs import files
from fulltilt.runs.policy import Policy
from fulltilt.runs.run import Run, as_run

if TYPE_CHECKING:
    from fulltilt.runs.to_onnx import Graph


def export(run: Run | str | os.PathLike[str], out: str | os.PathLike[str]) -> None:
    """The model maps a batch of raw observations to the actions that `run.policy` gives."""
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
    from fulltilt.runs.to_onnx import BATCH, Graph

    parts, spec = policy.task.observations.parts, policy.task.actions
    steps = (policy.history,) * (policy.history > 1)

    def act(*arrays: Any) -> Any:
        pairs = zip(arrays, parts, strict=True)
        window = tuple(x.reshape(BATCH, policy.history, *part.shape) for x, part in pairs)
        action = policy.decide(policy.weights, window)
        return action.reshape(BATCH, *spec.shape) if spec.labels else spec.to_env(action)

    graph, inputs = Graph(), []
    for part in parts:
        name = ".".join(["observation", *map(str, part.path)])
        shape = jax.ShapeDtypeStruct((BATCH, *steps, *part.shape), part.dtype)
        inputs.append(graph.input(name, shape, np.int64 if part.kind == "discrete" else part.dtype))
    action, dtype = graph.call(act, inputs), np.float32 if spec.kind == "continuous" else np.int64
    graph.output("action", *_labelled(graph, action, spec, dtype), spec.shape)
    return graph


def _labelled(graph: "Graph", action: str, spec: ActionSpec, dtype: Any) -> tuple[str, Any]:
    action = graph.cast(action, dtype)
    if not spec.labels:
        return action, dtype
    labels = [label for names in spec.labels for label in names]
    table = np.array(list(map(str, labels)), object) if spec.has_text else np.array(labels)
    offsets = np.cumsum([0, *spec.counts[:-1]]).reshape(spec.shape)
    return graph.node("Gather", table, graph.node("Add", action, offsets)), table.dtype
