"""A cache that is damaged, full or read-only is repaired, explained or used."""

import errno
import os
from pathlib import Path

import jax
import numpy as np
import pytest
from jax._src import compilation_cache

from fulltilt.kernels import building
from fulltilt.system import backend, cache, jax_internals
from fulltilt.training.autotune import timings

DAMAGE = {
    "halved": lambda data: data[: len(data) // 2],
    "emptied": lambda data: b"",
    "zeroed": lambda data: bytes(len(data)),
    "flipped": lambda data: bytes([data[0] ^ 1]) + data[1:],
}
damaged = pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "fulltilt"


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """Lists the builds, of a one-line library that takes the place of the kernels."""
    try:
        building.compiler()
    except building.BuildError:
        pytest.skip("there is no C++ compiler")
    (sources := tmp_path / "cpp").mkdir()
    (sources / "library.cc").write_text(
        'extern "C" __attribute__((visibility("default"))) bool is_sound() { return true; }'
    )
    monkeypatch.setattr(building, "_SOURCES", sources)
    monkeypatch.setattr(building.instructions, "compiler_flags", lambda name: [])
    return []


def load_kernels(builds):
    assert building.load("tiny", lambda: builds.append("built")).is_sound()


def spoil(path, damage):
    # Writing in place would change a library that this process has mapped.
    data = path.read_bytes()
    path.unlink()
    path.write_bytes(damage(data))


def refuse_writes(monkeypatch, home, number):
    """File modes do not bind root, so the calls that write are made to fail."""

    def guard(owner, name):
        def guarded(path, *arguments, usual=getattr(owner, name), **keywords):  # noqa: B008
            if Path(path).is_relative_to(home):
                raise OSError(number, os.strerror(number))
            return usual(path, *arguments, **keywords)

        monkeypatch.setattr(owner, name, guarded)

    for owner, name in ((Path, "write_bytes"), (os, "open"), (os, "utime")):
        guard(owner, name)


@damaged
def test_a_damaged_kernel_library_is_built_again_once(damage, builds, home):
    load_kernels(builds)
    spoil(*home.glob("kernels/*.so"), damage)
    load_kernels(builds)
    load_kernels(builds)
    assert len(builds) == 2


def test_a_whole_library_that_this_system_cannot_load_is_built_again(builds, home, monkeypatch):
    load_kernels(builds)
    (built,) = home.glob("kernels/*.so")
    # In a second cache, since the loader would remember the first one's path.
    monkeypatch.setenv("XDG_CACHE_HOME", str(home / "second"))
    cache.write(cache.private_cache() / "kernels" / built.name, b"for another system")
    load_kernels(builds)
    assert len(builds) == 2


@damaged
def test_a_damaged_timing_is_taken_again_once(damage, home):
    assert timings.cached("work", lambda: 0.25) == timings.cached("work", lambda: 9) == 0.25
    spoil(*home.glob("timings/*"), damage)
    assert timings.cached("work", lambda: 0.5) == timings.cached("work", lambda: 9) == 0.5


@damaged
@pytest.mark.filterwarnings("error")
def test_a_damaged_program_is_compiled_again_once(damage, home, monkeypatch):
    store = cache.ProgramStore(home / "compiled", 10**9)
    backend.use_compile_cache()
    assert isinstance(compilation_cache._cache, cache.ProgramStore)
    monkeypatch.setattr(compilation_cache, "_cache", store)
    written = []
    monkeypatch.setattr(store, "put", lambda *x, put=store.put: written.append(put(*x)))

    def compile_and_run():
        lowered = jax.jit(lambda x: x + 1).lower(np.int32(0))
        with jax._src.config.persistent_cache_min_compile_time_secs(0):
            assert int(jax_internals.compile_with(lowered, {})(np.int32(1))) == 2
        return len(written)

    assert compile_and_run() == compile_and_run() == 1
    spoil(*home.glob("compiled/*"), damage)
    assert compile_and_run() == compile_and_run() == 2


def test_a_read_only_cache_is_read(builds, home, monkeypatch, capsys):
    load_kernels(builds)
    timings.cached("work", lambda: 0.25)
    (store := cache.ProgramStore(home / "compiled", 1000)).put("key", b"program")
    refuse_writes(monkeypatch, home, errno.EROFS)
    load_kernels(builds)
    assert (len(builds), timings.cached("work", lambda: 9), store.get("key")) == (
        1,
        0.25,
        b"program",
    )
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("number", [errno.EROFS, errno.ENOSPC, errno.EACCES])
def test_a_cache_that_cannot_be_written_is_explained_once(
    number, builds, home, monkeypatch, capsys
):
    refuse_writes(monkeypatch, home, number)
    load_kernels(builds)
    assert timings.cached("work", lambda: 0.25) == 0.25
    cache.ProgramStore(home / "compiled", 1000).put("key", b"program")
    (line,) = capsys.readouterr().err.splitlines()
    assert f"{home} cannot be written ({os.strerror(number)})" in line


@pytest.mark.parametrize("name", ["", "kernels"])
def test_a_file_in_the_place_of_a_folder_is_explained(name, builds, home, capsys):
    (home / name).parent.mkdir(exist_ok=True)
    (home / name).touch()
    load_kernels(builds)
    (line,) = capsys.readouterr().err.splitlines()
    assert str(home) in line
    assert "XDG_CACHE_HOME" in line


def test_a_cache_that_others_can_write_to_is_explained(home, capsys):
    cache.private_cache().chmod(0o777)
    assert cache.private_cache() is None
    assert f"Another user can write to {home}" in capsys.readouterr().err


def test_the_programs_that_were_used_longest_ago_make_room(home):
    store = cache.ProgramStore(home / "compiled", 3500)
    for age, key in enumerate("cba"):
        store.put(key, bytes(1000))
        os.utime(home / "compiled" / f"{key}-cache", (100 - age, 100 - age))
    store.get("a")
    store.put("d", bytes(1000))
    assert [key for key in "abcd" if store.get(key)] == ["a", "c", "d"]
