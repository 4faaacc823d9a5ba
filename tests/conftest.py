import collections
import gc
import os
from pathlib import Path

import jax
import pytest
from hypothesis import settings

from fulltilt.core.cache import private_cache
from fulltilt.engine import backend

# [batch] against [batch, 1] broadcasts in silence, the classic way for a critic not to learn.
jax.config.update("jax_numpy_rank_promotion", "raise")
# Nearly all of the tests' time is tracing and compiling, which these three make cheaper.
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(50_000, 20, 20)
os.environ["XLA_FLAGS"] = f"{os.getenv('XLA_FLAGS', '')} --xla_cpu_parallel_codegen_split_count=1"
settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="Run every case of every test.")


def pytest_collection_modifyitems(config, items):
    seen, kept, left_out = collections.Counter(), [], []
    for item in items:
        mark, test = item.get_closest_marker("every"), item.nodeid.partition("[")[0]
        skipped = mark and seen[test] % mark.args[0] and not config.getoption("--all")
        (left_out if skipped else kept).append(item)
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
    # With a limit, JAX looks at every entry each time that it adds one.
    backend._CACHE_BYTES = -1


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))


@pytest.fixture(autouse=True)
def compile_in_haste(request, monkeypatch):
    """Most tests take a few steps, and would spend their time in the optimiser of XLA."""
    optimised, learns = map(request.node.get_closest_marker, ("optimised", "learns"))
    jax.config.update("jax_disable_most_optimizations", not (optimised or learns))
    if not optimised:
        # XLA's older code generator takes half the time.
        options = {"xla_cpu_use_fusion_emitters": False} if learns else backend._HASTY_OPTIONS
        monkeypatch.setattr(backend, "_CPU_OPTIONS", options)


@pytest.fixture
def real_data():
    folder = Path(os.environ.get("FULLTILT_DATA", "absent"))
    if not folder.is_dir():
        pytest.skip("FULLTILT_DATA does not name a folder of real datasets")
    return folder
