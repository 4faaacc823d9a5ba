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
from fulltilt.runs.options import SWEEP_KEYWORDS
from fulltilt.runs.progress import without_time_summary


def main(arguments: Sequence[str]) -> int:
    arguments = run_flags.with_algorithm(arguments)
    parser = run_flags.parser_for("train", arguments)
    given = run_flags.parse(parser, arguments)
    if "out" not in given:
        if "overwrite" in given:
            parser.error("--overwrite replaces the run in --out. Give that too")
        source = str(getattr(given["source"], "path", given["source"]))
        given["out"] = _new_folder(algos.name_of(given["algo"]), source)
    if "seeds" in given or "over" in given:
        return print_group(ft.sweep(**given))
    if given.keys() & SWEEP_KEYWORDS:
        parser.error(
            "--max-parallel, --vectorise and --rank-by are for sweeps. Give --seeds or --sweep too"
        )
    with without_time_summary():
        print_ending(ft.train(**given))
    return 0


def _new_folder(algorithm: str, source: str) -> Path:
    stem = re.sub(r"[^\w-]+", "_", f"{algorithm}-{Path(source).name}")[:80]
    stem += time.strftime("-%Y%m%d-%H%M%S")
    names = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
    return next(path for name in names if not (path := Path("runs", name)).exists())
