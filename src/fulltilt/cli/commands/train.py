"""fulltilt train ALGO SOURCE"""

import itertools
import re
import time
from collections.abc import Sequence
from pathlib import Path

import fulltilt as ft
from fulltilt import algos
from fulltilt.cli import run_flags
from fulltilt.cli.printing import print_ending, print_group
from fulltilt.runs.progress import without_time_summary


def main(arguments: Sequence[str]) -> int:
    parser = run_flags.parser_for("train", arguments)
    given = run_flags.parse(parser, arguments)
    if "out" not in given:
        source = str(getattr(given["source"], "path", given["source"]))
        given["out"] = _new_folder(algos.name_of(given["algo"]), source)
    if "seeds" in given or "over" in given:
        return print_group(ft.sweep(**given))
    if given.keys() & run_flags.SWEEP_KEYWORDS:
        parser.error("--max-parallel and --vectorise are for sweeps. Give --seeds or --sweep too")
    with without_time_summary():
        print_ending(ft.train(**given))
    return 0


def _new_folder(algorithm: str, source: str) -> Path:
    stem = re.sub(r"[^\w-]+", "_", f"{algorithm}-{Path(source).name}")[:80]
    stem += time.strftime("-%Y%m%d-%H%M%S")
    names = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
    return next(path for name in names if not (path := Path("runs", name)).exists())
