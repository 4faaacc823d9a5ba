"""A policy as an ONNX model, with its normalisers inside."""

import functools
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import numpy as np
from numpy.typing import DTypeLike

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
    """Writes a run's policy as an ONNX model, for any size of batch.

    The model maps raw observations to the actions that `run.policy` gives. Like `run.policy`, it
    fails on an input that is NaN, infinite or out of range. Each `info` key that the policy reads
    is a further input, named `info.KEY`.

    Args:
        run: A run, or its folder. Its policy must have no recurrent state.
        out: The file to write, whose name ends with .onnx.

    Example:
        >>> ft.export("runs/sac", "policy.onnx")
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
    observations, actions = policy.task.observations, policy.task.actions
    metadata = {
        "observation_columns": observations.feature_names if observations.columns else [],
        "action_columns": actions.columns,
        "action_labels": actions.labels,
        "history": policy.history,
    }
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    onnx.checker.check_model(model, full_check=True)
    with files.replacing(out) as temporary:
        temporary.write_bytes(model.SerializeToString())


def _graph(policy: Policy) -> "Graph":
    from fulltilt.deploy.to_onnx import BATCH, Graph

    parts, info, spec = policy.task.observations.parts, policy.required_info, policy.task.actions
    history = (policy.history,) if policy.history > 1 else ()

    def act(*arrays: jax.Array) -> jax.Array:
        pairs = zip(arrays[: len(parts)], parts, strict=True)
        window = tuple(x.reshape(BATCH, policy.history, *part.shape) for x, part in pairs)
        given = {part.key: x for part, x in zip(info, arrays[len(parts) :], strict=True)}
        action = policy.decide(policy.weights, window, given)
        return action.reshape(BATCH, *spec.shape) if spec.labels else spec.to_env(action)

    # Each input's name, its part, and its axes between the batch and the part's own.
    declared = [(".".join(["observation", *map(str, x.path)]), x, history) for x in parts]
    declared += [(f"info.{part.key}", part, ()) for part in info]
    names = [name for name, *_ in declared]
    graph, inputs, invalid_counts = Graph(), [], []
    for name, part, axes in declared:
        if names.count(name) > 1:
            raise InputError(
                f"Two parts of the observation would both be the input {name!r}. Rename the key "
                "that has a dot in it."
            )
        shape = jax.ShapeDtypeStruct((BATCH, *axes, *part.shape), part.dtype)
        inputs.append(graph.input(name, shape, np.int64 if part.kind == "discrete" else part.dtype))
        invalid_counts += _invalid_counts(graph, name, part)
    action, dtype = graph.call(act, inputs), np.float32 if spec.kind == "continuous" else np.int64
    # The check comes before the labels, because ONNX Runtime gathers rows of text wrongly.
    action = _failing_if_any(graph, invalid_counts, action)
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


def _labelled(
    graph: "Graph", action: str, spec: ActionSpec, dtype: DTypeLike
) -> tuple[str, DTypeLike]:
    """The action as the labels of the table that it was learned from, if any, and its dtype."""
    action = graph.cast(action, dtype)
    if not spec.labels:
        return action, dtype
    labels = [label for names in spec.labels for label in names]
    table = np.array(list(map(str, labels)), object) if spec.has_text else np.array(labels)
    offsets = np.cumsum([0, *spec.counts[:-1]]).reshape(spec.shape)
    return graph.node("Gather", table, graph.node("Add", action, offsets)), table.dtype
