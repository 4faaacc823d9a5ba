import dataclasses
import inspect
import json
from pathlib import Path

import pytest
from toys import Counter, JaxCounter, Tally, train

import fulltilt as ft
from fulltilt.core import settings
from fulltilt.runs.options import SECTIONS, Limits, Options

DECLARED = settings.fields(Options) + settings.fields(Limits)


def test_each_option_is_in_one_section():
    listed = [field.name for section in SECTIONS.values() for field in settings.fields(section)]
    assert sorted(listed) == sorted(field.name for field in DECLARED)


def test_help_explains_every_keyword_of_train():
    parameters, text = inspect.signature(ft.train).parameters, " ".join(ft.train.__doc__.split())
    assert [name for name in parameters if f"{name}: " not in text] == []
    for field in DECLARED:
        assert parameters[field.name].default == field.default
        assert f"{', '.join(field.names)}: {field.setting.help}" in text


@pytest.mark.parametrize(("source", "lag"), [(Counter, 64), (JaxCounter(), 0)])
def test_a_run_records_no_open_choice(source, lag):
    ft.train(Tally(), source, steps=20, out="run", quiet=True, device="cpu")
    options = json.loads(Path("run/config.json").read_text())["options"]
    assert options.keys() == {field.name for field in dataclasses.fields(Options)}
    unset = {name for name, x in options.items() if x in (None, "auto")}
    assert unset == {"cluster", "patience", "spill_to", "opponent"}
    assert (options["lag"], options["eval_every"], options["workers"]) == (lag, 2, 0)


def test_a_folder_that_lacks_options_resumes():
    train(Tally(), JaxCounter(), 4, out="run")
    record = json.loads(Path("run/config.json").read_text())
    Path("run/config.json").write_text(json.dumps(record | {"options": {"threads": None}}))
    run = ft.resume("run", steps=8, source=JaxCounter(), algo=Tally, quiet=True)
    assert run.summary["updates"] == 8
