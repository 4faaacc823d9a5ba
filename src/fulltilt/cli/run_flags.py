"""The flags that describe a run, which `train` and `doctor` share."""

import argparse
import typing
from collections.abc import Sequence

import fulltilt as ft
from fulltilt import algos
from fulltilt.cli import loading
from fulltilt.cli.flags import Keywords, Parser, number, taken
from fulltilt.core import settings
from fulltilt.core.errors import InputError
from fulltilt.data.io.options import ReadOptions
from fulltilt.runs.options import SECTIONS, SEED, STEPS
from fulltilt.sweeps.grid import MAX_PARALLEL, SEEDS, sweepable

SWEEP_KEYWORDS = ("seeds", "over", "at_once", "vectorise")
QUIET_HELP = "Show warnings only, with no progress or notes."
_SOURCE_HELP = "An environment id, module:Id, or the path of a dataset."
_BOOLEANS = {"on": True, "true": True, "off": False, "false": False}


def parser_for(command: str, arguments: Sequence[str]) -> Parser:
    """The parser for the arguments after the first, which names the algorithm."""
    if not arguments or arguments[0].startswith("-"):
        _algorithms(command).parse(
            [argument for argument in arguments if argument in ("-h", "--help")]
        )
    algorithm = loading.algorithm(arguments[0])

    # The docstring's example is in Python.
    description = (algorithm.__doc__ or "").partition("Example:")[0]
    parser = Parser(command, description=description, usage="%(prog)s SOURCE [flags]")
    parser.prog += f" {arguments[0]}"
    parser.add_argument("source", metavar="SOURCE", help=_SOURCE_HELP)
    steps = f"{settings.DEFAULT_STEPS}, unless the algorithm has its own length"
    parser.add_argument("--steps", type=number, metavar="N", help=f"{STEPS.help} Default: {steps}.")
    parser.add_argument("--seed", type=number, metavar="N", help=f"{SEED.help} Default: 0.")
    parser.add_argument("--out", metavar="DIR", help="The run folder. Default: a new one in runs/.")
    parser.add_argument(
        "--env", metavar="ID", help="The environment to evaluate in. Default: the source."
    )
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
        help="When fine-tuning online, the dataset to mix in. Default: the earlier run's.",
    )
    parser.add_flags(quiet=QUIET_HELP)
    parser.add_settings("settings of the algorithm", settings.fields(algorithm))
    for title, section in SECTIONS.items():
        parser.add_settings(title, settings.fields(section))
    parser.add_reading()
    group = parser.add_argument_group("sweeps")
    group.add_argument("--seeds", type=number, metavar="K", help=SEEDS.help)
    group.add_argument(
        "--sweep",
        dest="over",
        action="extend",
        nargs="+",
        metavar="NAME=A,B",
        help="Train every combination, such as gamma=0.9,0.99 hidden=64x64,256x256.",
    )
    group.add_argument(
        "--max-parallel",
        "--at-once",
        dest="at_once",
        type=number,
        metavar="N",
        help=MAX_PARALLEL.help,
    )
    group.add_argument(
        "--vectorise",
        action=argparse.BooleanOptionalAction,
        help="Train the runs in one vmapped program, not in processes (default: on a GPU).",
    )
    return parser


def parse(parser: Parser, arguments: Sequence[str]) -> Keywords:
    """The arguments, as keywords for the Python interface."""
    algorithm, given = loading.algorithm(arguments[0]), parser.parse(arguments[1:])
    if "over" in given:
        given["over"] = _swept(given["over"], algorithm, given)
    chosen = taken(given, algorithm)
    if "preset" in given:
        given["algo"] = algorithm.preset(given.pop("preset"), **chosen)
    else:
        given["algo"] = algorithm(**_inherited(given.get("start_from"), algorithm) | chosen)
    if reading := taken(given, ReadOptions):
        name = "offline_data" if "offline_data" in given else "source"
        given[name] = ft.Dataset.load(given[name], **reading)
    return given


def _swept(texts: Sequence[str], algorithm: type, given: Keywords) -> dict[str, list[object]]:
    """The grid that the values of `--sweep` describe."""
    fields = sweepable(algorithm)
    over = {}
    for text in texts:
        name, _, values = text.partition("=")
        name = name.strip().replace("-", "_")
        if not values:
            raise InputError(f"Cannot read --sweep {text}. Write it as gamma=0.9,0.99.")
        field = fields.get(name)
        if name in over or (field.name if field else name) in given:
            raise InputError(f"{name} is given twice. Put all of its values in one --sweep.")
        kind = field.kind if field else None
        over[name] = [_value(x.strip(), kind) for x in values.split(",") if x.strip()]
    return over


def _value(text: str, kind: object) -> object:
    """One swept value. What cannot be read stays text, for the setting to refuse."""
    if typing.get_origin(kind) is tuple:
        return [_value(item, typing.get_args(kind)[0]) for item in text.lower().split("x")]
    try:
        if kind is bool:
            return _BOOLEANS[text.lower()]
        return number(text) if kind in (int, float) else text
    except (KeyError, ValueError):
        return text


def _inherited(folder: str | None, algorithm: type) -> Keywords:
    """The settings of the run that is fine-tuned, as far as `algorithm` has them too."""
    own = None if algorithm.__module__.startswith(algos.__name__) else algorithm
    earlier = vars(ft.load(folder, algo=own).algo) if folder else {}
    return {f.name: earlier[f.name] for f in settings.fields(algorithm) if f.name in earlier}


def _algorithms(command: str) -> Parser:
    """A parser that only prints help, or says that the algorithm comes first."""
    usage = "%(prog)s ALGO SOURCE [flags]"
    if command == "doctor":
        usage += "\n       %(prog)s DIR"
    listing = "\n".join(f"  {name:8}{summary}" for name, summary in algos.SUMMARIES.items())
    parser = Parser(
        command,
        usage=usage,
        epilog=f"algorithms:\n{listing}\n\n`fulltilt {command} ALGO --help` lists every flag.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "ALGO", default=None, help="One of those below, or module:Class. It comes first."
    )
    parser.add_argument("SOURCE", default=None, help=_SOURCE_HELP)
    return parser
