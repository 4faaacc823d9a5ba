import os
from pathlib import Path

import jax
import pytest
from hypothesis import settings

from fulltilt.engine import backend

# [batch] against [batch, 1] broadcasts in silence, the classic way for a critic not to learn.
jax.config.update("jax_numpy_rank_promotion", "raise")
settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_compile_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))


@pytest.fixture(autouse=True)
def compile_in_haste(request, monkeypatch):
    """Most tests take a few steps, and would spend their time in the optimiser of XLA."""
    hasty = not request.node.get_closest_marker("optimised")
    jax.config.update("jax_disable_most_optimizations", hasty)
    if hasty:
        monkeypatch.setattr(backend, "_CPU_OPTIONS", backend._HASTY_OPTIONS)


@pytest.fixture
def real_data():
    folder = Path(os.environ.get("FULLTILT_DATA", "absent"))
    if not folder.is_dir():
        pytest.skip("FULLTILT_DATA does not name a folder of real datasets")
    return folder
