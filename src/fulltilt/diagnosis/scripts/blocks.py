"""The phase of a line in a flat script, which has no functions to go by.

A few lines are anchors: they step an environment, or take a gradient step. Any other line gets its
phase from the smallest block around it that holds an anchor. So a target network's pass belongs to
the learner, and the same call before an environment's step is inference.
"""

import ast
import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from fulltilt.diagnosis.scripts import phases
from fulltilt.diagnosis.scripts.records import Frame

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Module)
_LOOPS = (ast.For, ast.While)
_STEPS_AN_ENVIRONMENT = r"\w*(env|sim)\w*\.step\("
_TAKES_A_GRADIENT_STEP = r"\.backward\(|\w*(opt|adam)\w*\.step\(|apply_gradients|apply_updates"
_LOGS = r"^print\(|\.(add_scalars?|add_histogram|writerow|flush|fsync)\(|\b(wandb|logger|json)\."
_BUFFER = r"\w*(rb|buf|replay|memory)\w*"
_STORES_OR_SAMPLES = (
    rf"{_BUFFER}\.(add|append|push|put|store|extend|sample)|(sample|choices?)\(.*\b{_BUFFER}"
)
_MOVES_DATA = r"\.(to|cpu|cuda|item|numpy)\("


class Blocks:
    """Places the lines of the user's own files. Only with a GPU is moving data a phase."""

    def __init__(self, *, uses_gpu: bool) -> None:
        self._uses_gpu = uses_gpu
        # For each file, the phases that samples have shown below each of its lines.
        self._seen: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))

    def note(self, frame: Frame, phase: str) -> None:
        self._seen[frame.function.file][frame.line].add(phase)

    def announced(self, frame: Frame) -> str | None:
        """The phase that a block around the line names, as `if step % eval_every == 0` does."""
        for node in _statements_around(frame):
            if not isinstance(node, (ast.If, *_LOOPS)) or frame.line < node.body[0].lineno:
                continue
            is_in_body = frame.line <= (node.body[-1].end_lineno or 0)
            heading = node.iter if isinstance(node, ast.For) else node.test
            named = map(phases.of_words, re.findall(r"\w+", ast.unparse(heading)))
            phase = next(filter(None, named), None)
            if re.search(r"(eval|test)_?\w*\.step\(", ast.unparse(node)):
                phase = phase or ("evaluation" if self._steps_only_to_evaluate(node) else None)
            if phase and is_in_body and "learner" not in self._anchors(frame, node):
                return phase
        return None

    def phase_of(self, frame: Frame, *, is_network: bool) -> str | None:
        """The line's phase, or None if its function has no anchor, so that its caller decides."""
        around = _statements_around(frame)
        if not around:
            return None
        text = _heading(around[0])
        if re.search(_STEPS_AN_ENVIRONMENT, text) and not is_network:
            return "environment"
        for pattern, phase in ((_LOGS, "logging"), (_STORES_OR_SAMPLES, "replay")):
            if re.search(pattern, text) and not is_network:
                return phase
        if self._uses_gpu and not is_network and re.search(_MOVES_DATA, text):
            return "transfer"
        for depth, node in enumerate(around):
            anchors = self._anchors(frame, node)
            if "environment" in anchors:
                return self._beside_steps(frame, around[: depth + 1], is_network=is_network)
            if "learner" in anchors:
                return "learner"
        return None

    def _beside_steps(self, frame: Frame, around: list[ast.AST], *, is_network: bool) -> str:
        """For a line of a block that steps an environment, by whether it comes before or after."""
        children = list(_children(around[-1]))
        stepping = next(
            (x for x in children if "environment" in self._anchors(frame, x)), around[-1]
        )
        is_before = frame.line <= getattr(stepping, "lineno", frame.line)
        learns = "learner" in self._anchors(frame, around[-1])
        if isinstance(around[-1], ast.Module) or any(
            isinstance(x, _LOOPS) for x in _within(stepping)
        ):
            # The rollout is a loop of its own, so what follows it prepares the updates.
            return "learner" if learns and not is_before else phases.UNEXPLAINED
        if _stores(around[0]) and not is_network:
            return "replay"
        if is_before:
            return "inference"
        is_update = is_network or re.search(r"target|batch|loss", _heading(around[0]))
        return "learner" if learns and is_update else phases.UNEXPLAINED

    def _anchors(self, frame: Frame, node: ast.AST) -> set[str]:
        """Which of "environment" and "learner" happen in a statement, or in those inside it."""
        found, seen = set[str](), self._seen[frame.function.file]
        for statement in _within(node):
            text = _heading(statement)
            found |= {"learner"} if re.search(_TAKES_A_GRADIENT_STEP, text) else set()
            if re.search(r"(eval|test)_?\w*\.step\(|\.reset\(", text):
                continue
            found |= {"environment"} if re.search(_STEPS_AN_ENVIRONMENT, text) else set()
            body = next(_children(statement), None)
            last = body.lineno - 1 if body else statement.end_lineno or 0
            found.update(*(seen.get(line, ()) for line in range(statement.lineno, last + 1)))
        return found & {"environment", "learner"}

    @staticmethod
    def _steps_only_to_evaluate(node: ast.AST) -> bool:
        stepped = re.findall(r"(\w+)\.step\(", ast.unparse(node))
        return all(re.match("eval|test", name) for name in stepped)


def _children(node: ast.AST) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        elif isinstance(child, ast.ExceptHandler | ast.match_case):
            yield from child.body


def _within(node: ast.AST) -> Iterator[ast.stmt]:
    """A statement and those that it runs. A definition runs none of its own."""
    if isinstance(node, ast.stmt):
        yield node
    for child in _children(node):
        if not isinstance(child, (*_FUNCTIONS, ast.ClassDef)):
            yield from _within(child)


@functools.cache
def _heading(node: ast.AST) -> str:
    """A simple statement, or the first line of one that has a body."""
    return ast.unparse(node).partition("\n")[0]


def _stores(node: ast.AST) -> bool:
    """Whether it is like `rewards[step] = reward` or `rewards.append(reward)`."""
    is_indexed = isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Subscript)
    return is_indexed or ".append(" in _heading(node)


def _statements_around(frame: Frame) -> list[ast.AST]:
    """From the statement on the frame's line out to its function, or none if it has no source."""
    around: list[ast.AST] = []
    node: ast.AST | None = _parsed(frame.function.file)
    while node is not None:
        around = [node] if isinstance(node, _FUNCTIONS) else [node, *around]
        holding = (x for x in _children(node) if x.lineno <= frame.line <= (x.end_lineno or 0))
        node = next(holding, None)
    return around if len(around) > 1 else []


@functools.cache
def _parsed(file: str) -> ast.Module | None:
    try:
        return ast.parse(Path(file).read_bytes())
    except (OSError, SyntaxError, ValueError):
        return None


def forget_files() -> None:
    """A script may have been edited since an earlier diagnosis in this process."""
    _parsed.cache_clear()
    _heading.cache_clear()
