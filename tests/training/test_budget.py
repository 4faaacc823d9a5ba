"""What cannot fit is refused before it is taken, and the advice names settings that exist."""

import gc
import mmap
import re
import typing

import numpy as np
import psutil
import pytest
from toys import Counter, Tally, train

import fulltilt as ft
from fulltilt import algos
from fulltilt.core import settings
from fulltilt.core.errors import DivergedError
from fulltilt.data.io.options import ReadOptions
from fulltilt.engine.loops.host import HostLoop
from fulltilt.ope.results import OPEOptions
from fulltilt.system import memory
from fulltilt.training.setup import memory_budget


@pytest.fixture
def one_gigabyte(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 10**9)


@pytest.mark.parametrize(
    ("algo", "options", "message"),
    [
        (ft.PPO(num_envs=10**7), {}, r"A rollout .* Lower num_envs\.$"),
        (ft.PPO(rollout_length=10**7), {}, r"A rollout .* Lower rollout_length\.$"),
        (ft.VTrace(batch_size=10**8), {}, r"A rollout .* Lower batch_size\.$"),
        (ft.PPO(num_envs=10**6, rollout_length=1), {}, r"1,000,000 environments .* num_envs\.$"),
        (ft.PPO(num_envs=500), {"workers": 500}, r"500 workers .* Lower workers\.$"),
        (ft.PPO(epochs=10**9), {}, r"32,000,000,000 updates.* Lower epochs\.$"),
        (ft.SAC(), {"lag": 10**8}, r"Lower max_policy_lag\.$"),
        (ft.SAC(), {"eval_episodes": 10**10}, r"Lower eval_episodes\.$"),
        (ft.SAC(batch_size=10**8), {}, r"A batch .* Lower batch_size\.$"),
        (ft.QProp(critic_hidden=(10**5, 10**5)), {}, r"networks' .* Lower critic_hidden\.$"),
    ],
)
@pytest.mark.usefixtures("one_gigabyte")
def test_what_cannot_fit_is_refused_before_its_environments_are_made(algo, options, message):
    made = []

    def make():
        made.append(Counter())
        assert len(made) < 3
        return made[-1]

    with pytest.raises(ft.InputError, match=message):
        ft.train(algo, make, quiet=True, **{"workers": 0} | options)


@pytest.mark.usefixtures("one_gigabyte")
def test_heavy_environments_are_refused_after_the_first_few():
    # Garbage that was freed during the measuring would hide the growth.
    gc.collect()
    made = []

    def make():
        assert len(made) < 8
        # Unlike an array, this cannot reuse memory that an earlier test freed.
        made.append(mmap.mmap(-1, 40_000_000, flags=mmap.MAP_PRIVATE))
        np.frombuffer(made[-1], np.uint8).fill(1)

    with pytest.raises(ft.InputError, match=r"100 environments of \d\d\.\d MB each .* num_envs"):
        memory.copies(make, 100)
    assert memory.copies(int, 5) == [0] * 5


def test_more_workers_than_the_limit_on_open_files_allows_are_refused(monkeypatch):
    limits = {psutil.RLIMIT_NOFILE: (100, 100), psutil.RLIMIT_AS: (psutil.RLIM_INFINITY,) * 2}
    monkeypatch.setattr(psutil.Process, "rlimit", lambda _, kind: limits[kind])
    with pytest.raises(ft.InputError, match="ulimit -n"):
        train(Tally(num_envs=50), Counter, 100, workers=50)


@pytest.mark.usefixtures("one_gigabyte")
def test_more_runs_at_once_than_fit_are_refused():
    with pytest.raises(ft.InputError, match="Lower max_parallel to 3 or less"):
        ft.sweep(ft.PPO(), "CartPole-v1", seeds=4, at_once=4, out="group")


@pytest.mark.usefixtures("one_gigabyte")
def test_seeds_that_cannot_fit_are_refused_before_a_process_starts(monkeypatch):
    monkeypatch.delattr("subprocess.Popen")
    with pytest.raises(ft.InputError, match="Lower num_envs"):
        ft.sweep(ft.PPO(num_envs=10**7), "CartPole-v1", seeds=1000, out="group")


@pytest.mark.parametrize("name", algos.CLASSES)
def test_advice_names_only_settings_that_the_algorithm_has(name):
    algo = algos.named(name)()
    named = set(re.findall(r"\w+", memory_budget.lower(algo))) - {"Lower", "or"}
    assert named
    assert named <= vars(algo).keys()


def test_a_diverging_algorithm_is_not_told_to_lower_a_rate_that_it_lacks(monkeypatch):
    def advance(loop, iterations):
        raise DivergedError("a weight", 3)

    monkeypatch.setattr(HostLoop, "advance", advance)
    with pytest.raises(ft.InputError, match=r"by step 3\. Scale very large"):
        train(Tally(), Counter, 10)


@pytest.mark.parametrize("owner", [*map(algos.named, algos.CLASSES), OPEOptions, ReadOptions])
def test_a_number_that_compiled_code_cannot_hold_is_refused_by_name(owner):
    for field in settings.fields(owner):
        listed = typing.get_origin(field.kind) is tuple
        kind = typing.get_args(field.kind)[0] if listed else field.kind
        values = [10**5000, -(10**5000), np.nan, np.inf, -np.inf] * (kind in (int, float))
        # The schedule caps learning_starts, so that it can say "never".
        values += [10**20, -1, 0.5] * (kind is int and field.name != "learning_starts")
        for value in values:
            with pytest.raises(ft.InputError, match=f"^{field.name} is "):
                owner(**{field.name: (value,) if listed else value})


def test_learning_can_be_put_off_for_ever():
    algo = ft.DQN(hidden=(4,), buffer_size=100, learning_starts=10**20)
    assert train(algo, "CartPole-v1", 10).summary["updates"] == 0
