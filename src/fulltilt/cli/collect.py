"""fulltilt collect (DIR | random)"""

from collections.abc import Sequence

import fulltilt as ft
from fulltilt.cli.parsing import Parser
from fulltilt.core import settings
from fulltilt.runs.collection import Collecting


def main(arguments: Sequence[str]) -> None:
    parser = Parser("collect")
    parser.add_argument("run", metavar="DIR", help="A run folder, or the word random.")
    parser.add_argument("--env", metavar="ID", help="The environment. Default: the run's.")
    parser.add_argument("--out", metavar="FOLDER", required=True, help="The dataset to write.")
    parser.add_flags(best="Use the best policy, not the latest.")
    parser.add_settings("the recording", settings.fields(Collecting))
    given = parser.parse(arguments)

    if given.pop("best", False):
        given["run"] = ft.load(given["run"]).best()
    print(f"Wrote {given['out']}: {ft.collect(**given)}")
