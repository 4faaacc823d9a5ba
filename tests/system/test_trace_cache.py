import jax
import numpy as np
import pytest
from toys import assert_same_arrays, checkpoint, make_loop, small, train

import fulltilt as ft
from fulltilt.system import trace_cache


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(trace_cache.cache, "private_cache", lambda: tmp_path)
    monkeypatch.setattr(trace_cache, "_source_files", lambda: "the sources")


def test_a_function_is_traced_once_for_each_identity_and_shape():
    traces = []

    def double(x):
        traces.append(x.shape)
        return {"twice": 2 * x}

    for identity, size in [("a", 2), ("a", 2), ("a", 3), ("b", 2), (None, 4), (None, 4)]:
        shape = jax.ShapeDtypeStruct((size,), np.float32)
        stored = trace_cache.traced_once(
            identity, double, [shape], {"twice": 0}, jax.devices("cpu")[0]
        )
        assert stored(np.ones(size, np.float32))["twice"].tolist() == [2] * size
    assert traces == [(2,), (3,), (2,), (4,), (4,)]


def test_an_edit_or_a_damaged_entry_is_computed_again(tmp_path, monkeypatch):
    assert [trace_cache.remembered("a", lambda n=n: n) for n in (1, 2)] == [1, 1]
    (entry,) = (tmp_path / "traced").iterdir()
    entry.write_bytes(b"7" + entry.read_bytes()[1:])
    assert trace_cache.remembered("a", lambda: 3) == 3
    monkeypatch.setattr(trace_cache, "_source_files", lambda: "edited")
    assert trace_cache.remembered("a", lambda: 4) == 4


@pytest.mark.parametrize("name", ["ppo", "sac"])
@pytest.mark.every(4)
def test_new_rates_and_seeds_reuse_the_trace_and_still_take_effect(name, tmp_path, monkeypatch):
    train(small(name), "Pendulum-v1", 48)
    entries = sorted((tmp_path / "traced").iterdir())
    changed = small(name, learning_rate=0.02, gamma=0.5)
    train(changed, "Pendulum-v1", 48, seed=5, out="stored")
    assert sorted((tmp_path / "traced").iterdir()) == entries != []

    monkeypatch.setattr(trace_cache, "_source_files", lambda: None)
    train(changed, "Pendulum-v1", 48, seed=5, out="traced again")
    assert_same_arrays(checkpoint("stored"), checkpoint("traced again"))


def identity(algo, source="Pendulum-v1"):
    return make_loop(algo, source, begun=False).program.identity()


@pytest.mark.every(8)
def test_whatever_shapes_the_program_is_in_its_identity():
    others = [{"n_step": 2}, {"layer_norm": True}, {"critic_reduction": "mean"}, {"gamma": 0.0}]
    found = [identity(small("sac", **changes)) for changes in [{}, *others]]
    found.append(identity(small("sac"), "MountainCarContinuous-v0"))
    assert len(set(found) - {None}) == len(found)


def test_code_of_the_users_own_is_never_stored():
    class Mine(ft.SAC):
        pass

    assert identity(Mine(hidden=(4,), buffer_size=100)) is None
