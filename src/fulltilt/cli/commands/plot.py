"""fulltilt plot DIR..."""

from collections.abc import Sequence
from pathlib import Path

from fulltilt.cli.flags import Parser


def main(arguments: Sequence[str]) -> None:
    parser = Parser("plot")
    parser.add_argument("paths", metavar="DIR", nargs="+", help="Folders of runs, or of sweeps.")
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

    from fulltilt.runs.folder import RunFolder
    from fulltilt.sweeps import plots as sweeps
    from fulltilt.viz import plots as runs

    folders = [RunFolder(path) for path in given["paths"]]
    out = Path(given.get("out", (folders[0].path if len(folders) == 1 else Path()) / "curve.png"))
    if any(folder.group.exists() for folder in folders):
        sweeps.plot(folders, out)
    else:
        runs.plot(folders, out, given.get("env"))
    print(f"Wrote {out}")
