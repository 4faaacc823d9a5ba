import re
import runpy
from pathlib import Path

import pytest

from fulltilt.cli import main

pytestmark = pytest.mark.learns

ROOT = Path(__file__).parent.parent


@pytest.mark.every(4)
def test_the_tutorial_leads_from_a_csv_to_a_better_exported_policy(capsys):
    page, names = (ROOT / "docs/tutorial.md").read_text(), {}
    for kind, block in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if kind == "python":
            exec(block, names)
            continue
        for program, *arguments in map(str.split, block.splitlines()):
            if program == "python":
                runpy.run_path(str(ROOT / arguments[0]))
            else:
                assert main(arguments) == 0
    printed = capsys.readouterr().out
    assert len(re.findall(r"\(\+[\d.]+ to \+[\d.]+\) on runs/old", printed)) == 5
    assert "Warnings" not in printed.partition("95% intervals")[2]
    assert (names["setting"], names["values"].argmax()) == ("high", 0)
    assert names["settings"].tolist() == ["high", "off"]
