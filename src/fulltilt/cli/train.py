"""fulltilt train ALGO SOURCE"""

import argparse
import itertools
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import fulltilt as ft
from fulltilt import algos
from fulltilt.cli.parsing import Parser, number, taken
from fulltilt.cli.report import print_ending
from fulltilt.core import settings
from fulltilt.data.reading import Reading
from fulltilt.runs.options import SEED, STEPS, Limits, Options


def main(arguments: Sequence[str]) -> None:
    if not arguments or arguments[0].startswith("-"):
        _algorithms().parse([argument for argument in arguments if argument in ("-h", "--help")])
    algorithm = algos.named(arguments[0])

    parser = Parser("train", description=algorithm.__doc__, usage="%(prog)s SOURCE [flags]")
    parser.prog += f" {arguments[0]}"
    parser.add_argument("source", metavar="SOURCE", help="An environment id, module:Id or a file.")
    steps = "from iterations" if hasattr(algorithm, "iterations") else settings.DEFAULT_STEPS
    parser.add_argument("--steps", type=number, metavar="N", help=f"{STEPS.help} Default: {steps}.")
    parser.add_argument("--seed", type=number, metavar="N", help=f"{SEED.help} Default: 0.")
    parser.add_argument("--out", metavar="DIR", help="The run folder. Default: a new one in runs/.")
    parser.add_argument("--env", metavar="ID", help="Where to evaluate, if not in the source.")
    presets = ", ".join(algorithm.presets) or "none for this algorithm"
    parser.add_argument(
        "--preset", metavar="NAME", help=f"Named settings to start from: {presets}."
    )
    parser.add_argument(
        "--start-from", metavar="DIR", help="Fine-tune this run. Its settings are the defaults."
    )
    parser.add_argument(
        "--offline-data",
        metavar="FILE",
        help="When fine-tuning, the dataset to mix in, if not its.",
    )
    parser.add_flags(quiet="Show no progress.")
    parser.add_settings("settings of the algorithm", settings.fields(algorithm))
    parser.add_settings("options of the engine", settings.fields(Options) + settings.fields(Limits))
    parser.add_reading()
    given = parser.parse(arguments[1:])

    chosen = taken(given, algorithm)
    if "preset" in given:
        algo = algorithm.preset(given.pop("preset"), **chosen)
    else:
        algo = algorithm(**_inherited(given.get("start_from"), algorithm) | chosen)
    if "out" not in given:
        given["out"] = _new_folder(algos.name_of(algo), given["source"])
    if reading := taken(given, Reading):
        name = "offline_data" if "offline_data" in given else "source"
        given[name] = ft.Dataset.load(given[name], **reading)
    print_ending(ft.train(algo, **given))


def _inherited(folder: str | None, algorithm: type) -> dict[str, Any]:
    earlier = vars(ft.load(folder).algo) if folder else {}
    return {f.name: earlier[f.name] for f in settings.fields(algorithm) if f.name in earlier}


def _algorithms() -> Parser:
    """Only prints help, or says that the algorithm comes first."""
    listing = "\n".join(f"  {name:8}{summary}" for name, summary in algos.SUMMARIES.items())
    parser = Parser(
        "train",
        usage="%(prog)s ALGO SOURCE [flags]",
        epilog=f"algorithms:\n{listing}\n\n`fulltilt train ALGO --help` lists every flag.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("ALGO", default=None, help="The algorithm. It comes first.")
    parser.add_argument("SOURCE", default=None, help="An environment id, module:Id or a file.")
    return parser


def _new_folder(algorithm: str, source: str) -> Path:
    stem = re.sub(r"[^\w-]+", "_", f"{algorithm}-{Path(source).name}")[:80]
    stem += time.strftime("-%Y%m%d-%H%M%S")
    names = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
    return next(path for name in names if not (path := Path("runs", name)).exists())
