"""fulltilt resume DIR"""

from collections.abc import Sequence

import fulltilt as ft
from fulltilt.cli.parsing import Parser, number
from fulltilt.cli.report import print_ending
from fulltilt.core import settings
from fulltilt.runs.options import Limits, Options


def main(arguments: Sequence[str]) -> None:
    parser = Parser("resume")
    parser.add_argument("path", metavar="DIR", help="The run folder.")
    parser.add_argument(
        "--steps", type=number, metavar="N", help="The new total. Default: as last asked."
    )
    parser.add_argument("--source", help="The source again, if it has moved or was module:Id.")
    parser.add_argument("--env", metavar="ID", help="Where to evaluate, if that was module:Id.")
    parser.add_flags(quiet="Show no progress.")
    parser.add_argument("--cluster", metavar="ADDRESS", help="The Ray cluster, if the run had one.")
    device = [
        f._replace(default="the run's") for f in settings.fields(Options) if f.name == "device"
    ]
    parser.add_settings("options of the engine", [*device, *settings.fields(Limits)])
    given = parser.parse(arguments)
    print_ending(ft.resume(**given))
