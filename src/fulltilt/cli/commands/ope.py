"""fulltilt ope DIR... FILE"""

import dataclasses
import json
from collections.abc import Sequence

import fulltilt as ft
from fulltilt.cli.flags import Parser, taken
from fulltilt.cli.loading import opened
from fulltilt.cli.printing import print_list
from fulltilt.core import settings
from fulltilt.core.figures import figure
from fulltilt.data.io.options import ReadOptions
from fulltilt.ope.results import Estimate, OPEOptions, Report

_TITLES = {
    "fqe": "Fitted Q evaluation",
    "per_decision_is": "Per-decision sampling",
    "self_normalised_is": "Self-normalised sampling",
    "doubly_robust": "Doubly robust",
}


def main(arguments: Sequence[str]) -> None:
    parser = Parser("ope")
    parser.add_argument("paths", metavar="DIR", nargs="+", help="Run folders.")
    parser.add_argument("data", metavar="FILE", help="The dataset, ideally one not trained on.")
    parser.add_run()
    parser.add_flags(json="Print the result as JSON.")
    parser.add_settings("off-policy evaluation", settings.fields(OPEOptions))
    parser.add_reading()
    given = parser.parse(arguments)

    runs = [opened(path, given) for path in given["paths"]]
    reading = taken(given, ReadOptions)
    data = ft.Dataset.load(given["data"], **reading) if reading else given["data"]
    reports = ft.estimate(runs, data, **taken(given, OPEOptions))
    if "json" in given:
        each = [dataclasses.asdict(report) for report in reports]
        print(json.dumps(each[0] | ({"runs": each} if len(each) > 1 else {})))
        return
    first = reports[0]
    span = f"the first {first.horizon:,} steps" if first.horizon else "whole episodes"
    print(f"Return over {span}, discounted by {first.gamma}, with 95% intervals.")
    print(f"The log's own: {figure(first.logged_return)}, over {first.episodes:,} episodes.")
    for report in reports:
        _print(report, first.run)


def _print(report: Report, first: str) -> None:
    def shown(found: Estimate, *, signed: bool = False) -> str:
        value, low, high = (figure(x, signed=signed) for x in (found.value, found.low, found.high))
        return f"{value:>10}  ({low} to {high})"

    print(f"\n{report.run}")
    for name, title in _TITLES.items():
        found, change = report.estimates.get(name), report.differences.get(name)
        if found or report.effective_sample_size is not None:
            text = shown(found) if found else "no support"
            compared = f"{shown(change, signed=True)} on {first}" if change else ""
            print(f"  {title:26}{text:34}  {compared}".rstrip())
    if report.effective_sample_size is not None:
        print(f"  {'Effective sample size':26}{report.effective_sample_size:10,.1f}  episodes")
    print_list("  Warnings", report.warnings)
