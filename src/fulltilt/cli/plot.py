"""fulltilt plot DIR..."""

from collections.abc import Sequence
from pathlib import Path

from fulltilt.cli.parsing import Parser


def main(arguments: Sequence[str]) -> None:
    parser = Parser("plot")
    parser.add_argument("paths", metavar="DIR", nargs="+", help="Run folders.")
    parser.add_argument(
        "--out",
        metavar="FILE",
        help="A .png, .svg or .pdf. Default: curve.png in the folder, or here for several runs.",
    )
    parser.add_argument(
        "--env", metavar="ID", help="Where a model's contexts are from. Default: its own."
    )
    given = parser.parse(arguments)

    from fulltilt.runs.folder import RunFolder
    from fulltilt.runs.plots import plot

    folders = [RunFolder(path) for path in given["paths"]]
    out = Path(given.get("out", (folders[0].path if len(folders) == 1 else Path()) / "curve.png"))
    plot(folders, out, given.get("env"))
    print(f"Wrote {out}")
