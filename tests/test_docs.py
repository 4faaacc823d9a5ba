import re
from pathlib import Path

import pytest

from fulltilt import algos
from fulltilt.core import settings

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def settings_rows(name):
    fields = settings.fields(algos.named(name))
    return "".join(f"| `{f.name}` | `{f.default!r}` | {f.setting.help} |\n" for f in fields)


@pytest.mark.parametrize("name", algos.CLASSES)
def test_each_algorithm_page_ends_with_its_settings(name):
    page = (ROOT / "docs" / "algorithms" / f"{name}.md").read_text()
    assert page.rpartition("| --- |\n")[2] == settings_rows(name)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w-]", "", x.replace(" ", "-")) for x in titles]


@pytest.mark.learns
def test_the_python_in_the_manual_runs():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/running.md").read_text(), re.DOTALL)
    names = {}
    exec(code, names)
    assert (names["action"].shape, len(names["data"])) == ((1,), 3000)
