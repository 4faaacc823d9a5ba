"""kill -9 loses only the steps since the last checkpoint."""

import random
import signal
import time
from pathlib import Path

import forks
import pytest
import victims
from toys import Counter, Tally, assert_same_arrays, checkpoint, untimed

import fulltilt as ft
from fulltilt.runs.folder import RunFolder
from fulltilt.system import files

FOLDER = RunFolder("run")


def assert_ends_as_an_unbroken_run(steps):
    victims.go_on("run", steps)
    victims.go_on("whole", steps, checkpoint_seconds=1000)
    assert_same_arrays(checkpoint("run"), checkpoint("whole"))
    assert untimed("run") == untimed("whole")
    killed, whole = (ft.load(path, algo=Tally) for path in ("run", "whole"))
    assert_same_arrays(killed.best().policy.arrays, whole.best().policy.arrays)
    assert [path.name for path in FOLDER.path.rglob(".*") if path.name != ".lock"] == []


def test_at_random_moments(thorough):
    chance, in_a_save, passed = random.Random(0), 0, forks.CONTEXT.RawValue("q", 0)
    victims.go_on("run", 20)
    for _ in range(100 if thorough else 30):
        begun, training = forks.CONTEXT.Semaphore(0), forks.CONTEXT.Semaphore(0)
        victim = forks.started(victims.train_for_ever, begun, training, passed)
        # While it opens the folder, or else while it trains and saves after each block.
        sign, most = (begun, 0.3) if chance.random() < 0.3 else (training, 0.05)
        assert sign.acquire(timeout=120)
        time.sleep(chance.uniform(0, most))
        victim.kill()
        victim.join()
        assert victim.exitcode == -signal.SIGKILL

        saved = FOLDER.read_checkpoint(pytest.fail)[1]["steps"]
        policy_steps = files.read_arrays(FOLDER.policy)[1]["steps"]
        assert saved >= policy_steps >= FOLDER.read_summary()["steps"] >= passed.value
        unfinished = any(path.name != ".lock" for path in FOLDER.path.rglob(".*"))
        in_a_save += unfinished or saved > FOLDER.read_summary()["steps"]
    assert in_a_save >= 3
    assert_ends_as_an_unbroken_run(saved // 20 * 20 + 40)


@pytest.mark.parametrize("file", ["config", "metrics", "step-", "policy", "summary"])
def test_just_before_each_of_the_first_files_is_in_place(file):
    victim = forks.started(victims.die_before, file)
    victim.join()
    assert victim.exitcode == -signal.SIGKILL
    with pytest.raises(ft.InputError, match=r"holds no run|fulltilt (resume|train)"):
        ft.load("run", algo=Tally)
    assert_ends_as_an_unbroken_run(20)


@pytest.mark.parametrize("file", ["step-", "policy"])
def test_half_a_file_of_arrays_is_cleared_away(file):
    victims.go_on("run", 20)
    victim = forks.started(victims.die_while_writing, file)
    victim.join()
    assert victim.exitcode == -signal.SIGKILL
    assert_ends_as_an_unbroken_run(60)


def test_a_second_process_is_refused_until_the_first_is_gone():
    begun, training = forks.CONTEXT.Semaphore(0), forks.CONTEXT.Semaphore(0)
    first = forks.started(victims.train_for_ever, begun, training, forks.CONTEXT.RawValue("q"))
    assert training.acquire(timeout=120)
    with pytest.raises(ft.InputError, match="in use by a run that is still training"):
        victims.go_on("run", 10**9)
    first.kill()
    first.join()
    assert not FOLDER.is_locked()


def test_a_config_of_another_program_is_not_taken_for_a_false_start():
    FOLDER.path.mkdir()
    FOLDER.config.write_text('{"format": 1}')
    with pytest.raises(ft.InputError, match="would be overwritten"):
        victims.go_on("run", 20)
    assert Path("run/config.json").read_text() == '{"format": 1}'


def test_a_checkpoint_that_cannot_be_read_just_now_is_not_passed_over(monkeypatch):
    victims.go_on("run", 20)
    read, newest = files.safetensors.safe_open, max(FOLDER.checkpoints.glob("step-*"))

    def failing(path, *rest):
        if path == newest:
            raise OSError(24, "Too many open files")
        return read(path, *rest)

    monkeypatch.setattr(files.safetensors, "safe_open", failing)
    with pytest.raises(ft.InputError, match=r"Cannot read .*Too many open files"):
        ft.resume("run", steps=40, algo=Tally, source=Counter)


def test_a_folder_is_opened_only_with_the_class_that_made_it():
    victims.go_on("run", 20)
    with pytest.raises(ft.InputError, match="made with Tally, not SAC"):
        ft.load("run", algo=ft.SAC)
    record = FOLDER.read_config()
    record["settings"]["retired"] = 1
    files.write_json(FOLDER.config, record)
    with pytest.raises(ft.InputError, match="setting 'retired', which Tally lacks"):
        ft.load("run", algo=Tally)
