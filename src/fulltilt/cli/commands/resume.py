"""fulltilt resume DIR"""

from collections.abc import Sequence

import fulltilt as ft
from fulltilt.cli.flags import Parser, number
from fulltilt.cli.loading import algorithm
from fulltilt.cli.printing import print_ending, print_group
from fulltilt.core import settings
from fulltilt.runs.folder import RunFolder
from fulltilt.runs.options import Limits, Options
from fulltilt.runs.progress import own_ending
from fulltilt.sweeps.grid import AT_ONCE


def main(arguments: Sequence[str]) -> int:
    parser = Parser("resume")
    parser.add_argument("path", metavar="DIR", help="The folder of a run, or of a group.")
    parser.add_argument(
        "--steps", type=number, metavar="N", help="The new total. Default: as last asked."
    )
    parser.add_argument("--source", help="The source again, if it has moved or was module:Id.")
    parser.add_argument("--env", metavar="ID", help="Where to evaluate, if that was module:Id.")
    parser.add_argument(
        "--offline-data", metavar="FILE", help="The mixed dataset, if it has moved."
    )
    parser.add_algo()
    parser.add_flags(quiet="Show no progress.")
    parser.add_argument("--cluster", metavar="ADDRESS", help="The Ray cluster, if the run had one.")
    changeable = [
        f._replace(default="the run's")
        for f in settings.fields(Options)
        if f.name in ("device", "kernels")
    ]
    parser.add_settings("options of the engine", [*changeable, *settings.fields(Limits)])
    parser.add_argument(
        "--max-parallel", "--at-once", dest="at_once", type=number, metavar="N", help=AT_ONCE.help
    )
    given = parser.parse(arguments)
    given["algo"] = algorithm(given["algo"]) if "algo" in given else None
    if RunFolder(given["path"]).group.exists():
        group = ft.Group(given.pop("path"), algo=given.pop("algo"))
        return print_group(group.resume(**given))
    if "at_once" in given:
        parser.error(f"--at-once is for a group, and {given['path']} holds none")
    with own_ending():
        print_ending(ft.resume(**given))
    return 0
