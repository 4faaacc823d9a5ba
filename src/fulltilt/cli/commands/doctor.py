"""fulltilt doctor (ALGO SOURCE | DIR)"""

import dataclasses
import datetime
import json
import shlex
import textwrap
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import fulltilt as ft
from fulltilt import algos
from fulltilt.cli import run_flags
from fulltilt.cli.flags import number
from fulltilt.cli.printing import print_list, print_table
from fulltilt.runs.options import Device, Kernels, Precision, Side
from fulltilt.system.memory import readable

if TYPE_CHECKING:
    from fulltilt.diagnosis.result import Diagnosis

_BAR, _WIDTH, _MOST_CORES = 40, 100, 16
_CHOICES = {word for kind in (Device, Kernels, Precision, Side) for word in typing.get_args(kind)}


def main(arguments: Sequence[str]) -> None:
    words = [word for word in arguments if word != "--json"]
    command: list[str] = []
    if (
        len(words) == 1
        and words[0][:1] != "-"
        and (Path(words[0]).is_dir() or words[0] not in algos.CLASSES)
    ):
        found = ft.doctor(words[0])
    else:
        parser = run_flags.parser_for("doctor", words)
        parser.add_flags(json="Print one JSON object.")
        parser.add_argument(
            "--seconds", type=number, metavar="N", help="Time for the trials. Default: 60."
        )
        given = run_flags.parse(parser, words)
        found = ft.doctor(**{k: v for k, v in given.items() if k not in run_flags.FOR_GROUPS})
        if given.keys() & run_flags.FOR_GROUPS:
            found.findings.append("This is of one run, with none of the changes of a sweep.")
        command = ["fulltilt", "train", *_without(words, ["--seconds"])]
    if "--json" in arguments:
        print(json.dumps(dataclasses.asdict(found)))
    else:
        _print_time(found)
        _print_hardware(found)
        _print_advice(found, command)
        print_list("Also:", found.findings)


def _print_time(found: "Diagnosis") -> None:
    print(textwrap.fill(found.run, _WIDTH), end="\n\n")
    print(textwrap.fill(f"Bottleneck: {found.bottleneck}. {found.explanation}", _WIDTH), end="\n\n")
    for name, share in sorted(found.shares.items(), key=lambda item: -item[1]):
        if share >= 0.005:
            print(f"  {name:12}{share:4.0%}  {'#' * round(_BAR * share)}".rstrip())
    if found.overlapped >= 0.01:
        print(f"  Acting and learning overlap for {found.overlapped:.0%} of the time.")
    print()


def _print_hardware(found: "Diagnosis") -> None:
    rows = []
    if found.cores:
        shown = sorted(found.cores, reverse=True)
        rest = f", and {len(shown) - _MOST_CORES} less busy" * (len(shown) > _MOST_CORES)
        rows.append(["Cores", " ".join(f"{x:.0%}" for x in shown[:_MOST_CORES]) + rest])
    elif found.cores_in_use is not None:
        rows.append(["Cores", f"{found.cores_in_use:.1f} in use while training"])
    for gpu in found.gpus:
        facts = [gpu.name] + ([] if gpu.busy is None else [f"{gpu.busy:.0%} busy"])
        if gpu.total_bytes:
            facts.append(f"{readable(gpu.used_bytes or 0)} of {readable(gpu.total_bytes)} taken")
        rows.append(["GPU", ", ".join(facts)])
    if found.flops is not None:
        text = f"{found.flops / 1e9:,.1f} GFLOP/s"
        if peak := found.peak_flops:
            text += f", {found.flops / peak:.0%} of the {peak / 1e9:,.0f} measured as the peak"
        rows.append(["Arithmetic", text])
    took = datetime.timedelta(seconds=round(found.seconds))
    title = "Forecast" if found.status in ("running", "refused") else found.status.capitalize()
    memory = (
        f"{readable(found.peak_memory_bytes)} of memory{' so far' * (found.status == 'running')}"
    )
    print_table([*rows, [title, f"{took} for {found.steps:,} steps, and {memory}"]])


def _print_advice(found: "Diagnosis", command: list[str]) -> None:
    if not command:
        untried = list(map(shlex.join, found.untried))
        print_list("Worth trying, which `fulltilt doctor ALGO SOURCE` does:", untried)
        return
    better = "Fits" if found.status == "refused" else "Faster"
    for changes, title in (
        (False, f"{better}, and learns the same:"),
        (True, f"{better}, but changes what is learned:"),
    ):
        if advice := [x for x in found.advice if x.changes_learning == changes]:
            print(f"\n{title}")
        elif not changes:
            verb = "fits" if found.status == "refused" else "is faster"
            print(f"\nNothing that was tried {verb}{' and learns the same' * bool(found.advice)}.")
        for item in advice:
            pasted = shlex.join([*_without(command, item.flags), *item.flags])
            print(f"  {item.speedup:4.1f}x  {pasted}")
    for title, flags in (
        ("No help", found.no_help),
        ("No time to try (--seconds N)", found.untried),
    ):
        if flags:
            print(textwrap.fill(f"{title}: {'; '.join(map(shlex.join, flags))}", _WIDTH))


def _without(words: Sequence[str], flags: Sequence[str]) -> list[str]:
    """Without those flags and their values."""

    def name(word: str) -> str:
        return word.partition("=")[0].removeprefix("--").removeprefix("no-")

    dropped, kept, dropping = {name(x) for x in flags if x.startswith("--")}, [], False
    for word in words:
        if word.startswith("--"):
            dropping = name(word) in dropped
        elif not word[:1].isdigit():
            # Values are numbers, or one of a few words. Anything else is the source.
            dropping = dropping and word in _CHOICES
        kept += [word] * (not dropping)
    return kept
