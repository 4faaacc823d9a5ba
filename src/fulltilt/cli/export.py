"""fulltilt export DIR"""

from collections.abc import Sequence
from pathlib import Path

import fulltilt as ft
from fulltilt.cli.parsing import Parser


def main(arguments: Sequence[str]) -> None:
    parser = Parser("export")
    parser.add_argument("path", metavar="DIR", help="The run folder.")
    parser.add_argument("--out", metavar="FILE.onnx", help="Default: policy.onnx in the folder.")
    parser.add_flags(best="Use the best policy, not the latest.")
    given = parser.parse(arguments)

    run, out = ft.load(given["path"]), given.get("out", Path(given["path"], "policy.onnx"))
    ft.export(run.best() if "best" in given else run, out)
    print(f"Wrote {out}")
