"""A pytest plugin that runs a sample of the expensive cases, and another on each commit.

A case marked `every(n)` runs in one of each n consecutive rotations, and `dear` is `every(20)`.
Cases take turns in the order of their file, so each rotation has about as much to do. The
rotation is a number that comes from the commit, so the same commit runs the same sample.
"""

import collections
import datetime
import os
import subprocess
import zlib

import pytest

DEAR_PERIOD = 20
# This carries the rotation to the workers of pytest-xdist, which must all collect the same cases.
_VARIABLE = "FULLTILT_TEST_ROTATION"


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="Run every case of every test.")
    parser.addoption("--rotation", type=int, help="Run this sample, in place of the commit's.")


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        config.option.rotation = int(os.environ[_VARIABLE])
    elif config.option.rotation is None:
        config.option.rotation = rotation_of(config.rootpath)
    os.environ[_VARIABLE] = str(config.option.rotation)


def rotation_of(folder):
    """From the commit's hash, which a shallow clone has too. Outside git, from the date."""
    try:
        command = ["git", "rev-parse", "HEAD"]
        commit = subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return datetime.date.today().toordinal()
    return int(commit[:6], 16)


# Before -k and -m, so that they choose from the sample and do not change it.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.option.all:
        return
    # A test that is named on the command line runs whatever its turn.
    named = {argument.partition("::")[2] for argument in config.args if "::" in argument}
    seen, kept, left_out = collections.Counter(), [], []
    for item in items:
        period, turn = _turn_of(item, seen)
        is_due = (turn + config.option.rotation) % period == 0
        is_named = item.name in named or item.originalname in named
        (kept if is_due or is_named else left_out).append(item)
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept


def _turn_of(item, seen):
    """The case's period, and its place in that. `seen` counts the cases of each queue."""
    if item.get_closest_marker("dear"):
        # These are few and slow, so one queue for all files keeps them apart.
        period, queue = DEAR_PERIOD, "dear"
    elif mark := item.get_closest_marker("every"):
        period = mark.args[0]
        # Cases that share their set-up name the same turn.
        if "turn" in mark.kwargs:
            return period, mark.kwargs["turn"]
        queue = f"{item.nodeid.partition('::')[0]} {period}"
    else:
        return 1, 0
    seen[queue] += 1
    return period, zlib.crc32(queue.encode()) + seen[queue]


def pytest_terminal_summary(terminalreporter, config):
    if not config.option.all:
        terminalreporter.write_line(
            f"Of the expensive cases, this ran the sample --rotation {config.option.rotation}. "
            "--all runs them all."
        )
