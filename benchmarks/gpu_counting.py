"""Counts what a compiled program asks of a GPU, from XLA's scheduled HLO and its list of thunks.

A thunk is XLA's unit of work at run time. Those inside a command buffer are one CUDA graph.
"""

import dataclasses
import re
import statistics
from dataclasses import dataclass
from pathlib import Path

# These only name memory.
_NO_LAUNCH = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast"),
    *("after-all", "opt-barrier", "add-dependency", "copy-done", "fusion-done", "async-done"),
}
_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.\-]+) \([^\n]*\{\n(.*?)^\}", re.DOTALL | re.MULTILINE)
_INSTRUCTION = re.compile(r"%?([\w.\-]+) = .*? ([a-z][a-z\-]*)\(")


@dataclass(frozen=True)
class Work:
    # Kernels, library calls and copies.
    launches: float = 0
    # The times that the device stops until the host has read a condition.
    waits: float = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(self.launches + other.launches, self.waits + other.waits)

    def __mul__(self, times: float) -> "Work":
        return Work(times * self.launches, times * self.waits)


def controlled_by_host(dump: Path) -> set[str]:
    """The loops and branches that are in no CUDA graph, from the folder of one program's dump."""
    (metadata,) = dump.glob("*.thunk_metadata.txt")
    pairs = re.findall(r'annotation: "(.*?)"\s+thunk_id: (\d+)', metadata.read_text())
    names = {int(number): name for name, number in pairs}
    # If no graph was made, there is only the first of these files.
    thunks = max(dump.glob("*.thunk_sequence*.txt"), key=lambda path: len(path.name))
    found, graph_indent = set(), None
    for indent, number, kind in re.findall(r"^( *)(\d+): (k\w+)", thunks.read_text(), re.MULTILINE):
        if graph_indent is not None and len(indent) > graph_indent:
            continue
        graph_indent = len(indent) if kind == "kCommandBuffer" else None
        if kind in ("kWhile", "kConditional"):
            found.add(names[int(number)])
    return found


def work_of(hlo: str, on_host: set[str], unknown_passes: float) -> Work:
    """The work of one call. A branch counts as the mean of its sides.

    Args:
        hlo: The optimised program.
        on_host: What `controlled_by_host` gives.
        unknown_passes: The passes of a loop whose length depends on the data.
    """
    matches = list(_COMPUTATION.finditer(hlo))
    bodies = {match[2]: match[3].splitlines() for match in matches}

    def of_computation(name: str) -> Work:
        return sum(map(of_instruction, bodies[name]), Work())

    def of_instruction(line: str) -> Work:
        found = _INSTRUCTION.search(line)
        if found is None or found[2] in _NO_LAUNCH:
            return Work()
        decision = Work(launches=1, waits=found[1] in on_host)
        if found[2] == "while":
            (body,), (condition,) = _called(line, "body"), _called(line, "condition")
            if known := re.search(r'known_trip_count":\{"n":"(\d+)', line):
                return of_computation(body) * int(known[1])
            test = of_computation(condition) + decision
            return (of_computation(body) + test) * unknown_passes + test
        if found[2] == "conditional":
            names = _called(line, "(?:true_computation|false_computation|branch_computations)")
            sides = [dataclasses.astuple(of_computation(name)) for name in names]
            return Work(*map(statistics.mean, zip(*sides, strict=True))) + decision
        if found[2] == "call":
            return of_computation(*_called(line, "to_apply"))
        return Work(launches=1)

    return of_computation(next(match[2] for match in matches if match[1]))


def _called(line: str, attribute: str) -> list[str]:
    values = re.findall(rf"\b{attribute}=(\{{.*?\}}|%?[\w.\-]+)", line)
    return [name for value in values for name in re.findall(r"[\w.\-]+", value)]
