"""fulltilt plot DIR..."""

from collections.abc import Sequence
from pathlib import Path

import fulltilt as ft
from fulltilt.cli.flags import Parser


def main(arguments: Sequence[str]) -> None:
    parser = Parser("plot")
    parser.add_argument(
        "paths",
        metavar="DIR",
        nargs="+",
        help="Folders of runs or of sweeps, or folders that hold those.",
    )
    parser.add_argument(
        "--metric",
        metavar="NAME",
        help="A column of metrics.csv, such as info/fill_rate. Default: the return, or a loss.",
    )
    parser.add_argument(
        "--out",
        metavar="FILE",
        help="A .png, .svg or .pdf. Default: curve.png in the folder, or here for several runs.",
    )
    parser.add_argument(
        "--env",
        metavar="ID",
        help="The environment in which to plot a model's contexts. Default: the run's.",
    )
    given = parser.parse(arguments)

    paths = given.pop("paths")
    out = given.setdefault("out", Path(paths[0] if len(paths) == 1 else "", "curve.png"))
    ft.plot(paths, **given)
    print(f"Wrote {out}")
