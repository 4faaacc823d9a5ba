import os
from pathlib import Path

import haste
import pytest
from hypothesis import settings

from fulltilt.kernels import instructions, library
from fulltilt.system import backend, fallbacks

pytest.register_assert_rewrite("journeys", "toys")

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_compile_cache(tmp_path_factory, worker_id):
    """An empty cache for each session. Its workers share it, so each program is compiled once."""
    base = tmp_path_factory.getbasetemp()
    os.environ["XDG_CACHE_HOME"] = str((base if worker_id == "master" else base.parent) / "cache")
    backend.use_compile_cache()
    # Until the kernels are built, short runs go without them, and two might then differ.
    for name in instructions.runnable()[:1]:
        library.load(name)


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
