import logging
import sys
from pathlib import Path

import pytest

from fulltilt.runs.progress import Display
from fulltilt.system import fallbacks, messages


def say_one_of_each(*, quiet=False):
    display = Display(quiet=quiet)
    display.note("a note")
    display.warn("a warning, 100%")
    fallbacks.report("a fallback")


@pytest.fixture
def root():
    """The root logger, put back as it was."""
    logger = logging.getLogger()
    level, handlers = logger.level, list(logger.handlers)
    yield logger
    for handler in set(logger.handlers) - set(handlers):
        logger.removeHandler(handler)
        handler.close()
    logger.setLevel(level)
    messages.logger.setLevel(logging.NOTSET)


def test_by_default_they_are_printed_and_quiet_drops_the_notes(capsys):
    say_one_of_each()
    assert capsys.readouterr().err == "a note\na warning, 100%\na fallback\n"
    say_one_of_each(quiet=True)
    assert capsys.readouterr().err == "a warning, 100%\n"


@pytest.mark.parametrize(("level", "note"), [("WARNING", "a note"), ("INFO", "INFO a note")])
def test_with_a_console_handler_each_appears_once(level, note, root, capsys):
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
    root.addHandler(handler)
    root.setLevel(level)
    say_one_of_each()
    assert capsys.readouterr().err == f"{note}\nWARNING a warning, 100%\nWARNING a fallback\n"


def test_a_log_file_has_them_too(root, capsys):
    root.addHandler(logging.FileHandler("log"))
    root.setLevel("INFO")
    say_one_of_each()
    assert capsys.readouterr().err == Path("log").read_text() != ""


@pytest.mark.usefixtures("root")
def test_the_logger_s_level_silences_them(capsys):
    logging.getLogger("fulltilt").setLevel("ERROR")
    say_one_of_each()
    assert not capsys.readouterr().err
