"""fulltilt resume DIR"""

from collections.abc import Sequence

import fulltilt as ft
from fulltilt.cli.flags import Parser, number
from fulltilt.cli.loading import algorithm
from fulltilt.cli.printing import print_ending, print_group
from fulltilt.cli.run_flags import QUIET_HELP
from fulltilt.core import settings
from fulltilt.runs.folder import RunFolder
from fulltilt.runs.options import Limits, Options
from fulltilt.runs.progress import without_time_summary
from fulltilt.sweeps.grid import MAX_PARALLEL


def main(arguments: Sequence[str]) -> int:
    parser = Parser("resume")
    parser.add_argument("path", metavar="DIR", help="The folder of a run, or of a sweep.")
    parser.add_argument(
        "--steps", type=number, metavar="N", help="The new total of steps. Default: the last total."
    )
    parser.add_argument("--source", help="The source again, if it has moved or was module:Id.")
    parser.add_argument(
        "--env", metavar="ID", help="The evaluation environment, if it was module:Id."
    )
    parser.add_argument(
        "--offline-data", metavar="FILE", help="The dataset that was mixed in, if it has moved."
    )
    parser.add_algo()
    parser.add_flags(quiet=QUIET_HELP)
    parser.add_argument("--cluster", metavar="ADDRESS", help="The Ray cluster, if the run had one.")
    changeable = [
        f._replace(default="the run's")
        for f in settings.fields(Options)
        if f.name in ("device", "kernels")
    ]
    parser.add_settings("hardware", changeable)
    parser.add_settings("stopping early", settings.fields(Limits))
    parser.add_argument(
        "--max-parallel",
        "--at-once",
        dest="at_once",
        type=number,
        metavar="N",
        help=MAX_PARALLEL.help,
    )
    given = parser.parse(arguments)
    given["algo"] = algorithm(given["algo"]) if "algo" in given else None
    if RunFolder(given["path"]).group.exists():
        group = ft.Group(given.pop("path"), algo=given.pop("algo"))
        return print_group(group.resume(**given))
    if "at_once" in given:
        parser.error(f"--max-parallel is for a sweep, and {given['path']} holds none")
    with without_time_summary():
        print_ending(ft.resume(**given))
    return 0
