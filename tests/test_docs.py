import functools
import itertools
import re
import runpy
import shutil
from pathlib import Path

import manual
import numpy as np
import pytest
import surface
from manual import PAGES, ROOT
from toys import small, train

import fulltilt as ft
from fulltilt import algos, extend
from fulltilt.cli import main
from fulltilt.cli.flags import Parser
from fulltilt.core import settings
from fulltilt.runs.options import SECTIONS


def settings_rows(name):
    fields = settings.fields(algos.named(name))
    return "".join(f"| `{f.name}` | `{f.default!r}` | {f.setting.help} |\n" for f in fields)


@pytest.mark.parametrize("name", algos.CLASSES)
def test_each_algorithm_page_ends_with_its_settings(name):
    page = (ROOT / "docs" / "algorithms" / f"{name}.md").read_text()
    assert page.rpartition("| --- |\n")[2] == settings_rows(name)


@pytest.mark.parametrize("title", SECTIONS)
def test_the_options_are_listed_as_they_are_declared(title):
    table = manual.options_table(SECTIONS[title])
    assert f"\n\n{table}\n\n" in (ROOT / "docs" / "commands.md").read_text(), table


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w-]", "", x.replace(" ", "-")) for x in titles]


def test_the_references_name_everything():
    commands, python, extending = (
        (ROOT / "docs" / f"{name}.md").read_text() for name in ("commands", "python", "extending")
    )
    rows = {x.split()[1][1:]: x for x in commands.splitlines() if re.match(r"\| `\w", x)}
    shared = commands.partition("## train")[2]
    for label, flags in surface.commands():
        said = rows[label.split()[1]]
        said += shared * bool(re.search("Below|Reading|Those of", said))
        either = (re.sub("^--(no-)?", "`--(no-)?", flag) + "`" for flag in flags)
        assert [x for x in either if not re.search(x, said)] == []
    assert [x for x in ft.__all__ if not re.search(rf"`ft\.{x}\b", python)] == []
    assert [x for x in extend.__all__ if not re.search(rf"`{x}\b", extending)] == []


def pages_with(find):
    """The tutorial has a test of its own."""
    pages = [page for page in PAGES if list(find(page)) and page.name != "tutorial.md"]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


@pages_with(lambda page: manual.blocks(page, "python"))
@pytest.mark.every(6)
def test_its_python_runs(page, monkeypatch):
    monkeypatch.setattr(ft, "sweep", functools.partial(ft.sweep, steps=2048))
    for code in manual.blocks(page, "python"):
        names = {}
        exec(re.sub(r"steps=\d\d+_000", "steps=4096", code), names)
        assert names["run"].summary["updates"] > 0


class ParsedError(Exception):
    pass


@pages_with(manual.commands)
def test_its_commands_are_understood(page, monkeypatch):
    def parse_alone(parser, arguments, parse=Parser.parse):
        raise ParsedError(parse(parser, arguments))

    monkeypatch.setattr(Parser, "parse", parse_alone)
    monkeypatch.setattr(ft, "doctor", lambda path, **_: parse_alone(Parser("doctor"), []))
    for program, *words in manual.commands(page):
        # `installing.py` runs pip's, and `two_hosts.py` Ray's.
        assert program in ("fulltilt", "make", "pip", "ray")
        if program == "make":
            assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()
        if program == "fulltilt":
            with pytest.raises(ParsedError):
                main(words)


def provide(name, request):
    """What a page takes the reader to have."""
    if name.endswith(".h5"):
        shutil.copy(request.getfixturevalue("real_data") / name, name)
    elif name == "stays.csv":
        runpy.run_path(str(ROOT / "examples" / "hospital_log.py"))
    elif name.endswith(".csv"):
        data = ft.collect("random", "Pendulum-v1", steps=2000, out=Path(name).stem)
        table = np.column_stack(
            [np.arange(2000) // 200, data.observations, data.actions, data.rewards]
        )
        np.savetxt(name, table, delimiter=",", header="episode,x,y,spin,action,reward", comments="")
    elif name.startswith("examples/"):
        shutil.copytree(ROOT / "examples", "examples", dirs_exist_ok=True)
    elif name == "runs/sac":
        train(small("sac"), "Pendulum-v1", 30, out=name)
    elif name in ("runs/bc", "runs/cql"):
        data = ft.collect("random", "Pendulum-v1", steps=30, out=Path(name).name)
        train(small(Path(name).name), data, 2, out=name)


@pages_with(lambda page: manual.commands(page, "fulltilt"))
@pytest.mark.every(36)
def test_its_commands_run(page, request, capsys, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    for _, *words in manual.commands(page, "fulltilt"):
        for before, word in itertools.pairwise(words):
            if before != "--out" and not Path(word).exists():
                provide(word, request)
        # `two_hosts.py` has a cluster, and `test_scripts.py` a script.
        if not {"--cluster", "--"} & set(words):
            assert main(manual.made_quick(*words)) == 0, capsys.readouterr().err
            assert capsys.readouterr().out
