import collections
import os
from pathlib import Path

import haste
import pytest
from hypothesis import settings

from fulltilt.core import fallbacks
from fulltilt.core.cache import private_cache

pytest.register_assert_rewrite("journeys", "toys")

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="Run every case of every test.")


def pytest_collection_modifyitems(config, items):
    seen, kept, left_out = collections.Counter(), [], []
    for item in items:
        mark, test = item.get_closest_marker("every"), item.nodeid.partition("[")[0]
        skipped = item.get_closest_marker("dear") or (mark and seen[test] % mark.args[0])
        (left_out if skipped and not config.getoption("--all") else kept).append(item)
        seen[test] += 1
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept


@pytest.fixture(scope="session", autouse=True)
def private_compile_cache(tmp_path_factory, worker_id):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    if worker_id != "master":
        # The workers of one session build the kernels once.
        (kernels := tmp_path_factory.getbasetemp().parent / "kernels").mkdir(exist_ok=True)
        (private_cache() / "kernels").symlink_to(kernels)


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = (Path(__file__).parents[1] / name for name in ("tests", "examples"))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, folders)))


@pytest.fixture(autouse=True)
def compile_in_haste(request):
    haste.compile_for(*map(request.node.get_closest_marker, ("optimised", "learns")))


@pytest.fixture(autouse=True)
def no_fallback_reported_yet(monkeypatch):
    monkeypatch.setattr(fallbacks, "_reported", set())


@pytest.fixture
def thorough(request):
    return request.config.getoption("--all")


@pytest.fixture
def real_data():
    folder = Path(os.environ.get("FULLTILT_DATA", "absent"))
    if not folder.is_dir():
        pytest.skip("FULLTILT_DATA does not name a folder of real datasets")
    return folder
