import errno
import json
import os
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from tensorboardX.proto.event_pb2 import Event
from toys import Counter, Tally, assert_same_arrays, checkpoint, train

import fulltilt as ft
from fulltilt.runs import metrics
from fulltilt.runs.folder import RunFolder
from fulltilt.system.cache import private_cache

FOLDER = RunFolder("run")


def resume(steps, **options):
    return ft.resume("run", steps=steps, source=Counter, algo=Tally(), **options)


def test_what_a_run_writes():
    run = train(Tally(), Counter, 40, out="run", eval_every=20, log_every=10, seed=3)
    config, summary = (json.loads(path.read_text()) for path in (FOLDER.config, FOLDER.summary))
    assert (config["format"], config["seed"], config["settings"]["buffer_size"]) == (1, 3, 1000)
    assert summary == run.summary == ft.load("run", algo=Tally()).summary
    # Two observations of 8 bytes, an action, a reward and two flags.
    assert (summary["steps"], summary["updates"], summary["replay_bytes"]) == (40, 40, 26_000)
    phases = summary["phase_seconds"]
    assert min(phases[name] for name in phases if name != "transfer") > 0
    training = summary["wall_seconds"] - summary["compile_seconds"] - phases["evaluation"]
    assert summary["steps_per_second"] == pytest.approx(40 / training, rel=0.05)
    assert summary["peak_memory_bytes"] > 50e6

    rows = metrics.read(FOLDER.metrics)
    seen = [(row["steps"], row["episode_return"], row.get("eval_return")) for row in rows]
    assert seen == [(10, 5, None), (20, 5, 5), (30, 5, None), (40, 5, 5)]

    records, evaluated = next(FOLDER.path.glob("*tfevents*")).read_bytes(), []
    while records:
        (length,) = struct.unpack("<Q", records[:8])
        event, records = Event.FromString(records[12 : 12 + length]), records[16 + length :]
        evaluated += [
            (event.step, v.simple_value) for v in event.summary.value if v.tag == "eval_return"
        ]
    assert evaluated == [(20, 5), (40, 5)]


def test_without_a_folder_nothing_is_written():
    assert train(Tally(), Counter, 10, eval_every=5).path is None
    assert not list(Path().iterdir())


def test_a_folder_in_use_is_refused():
    def intrude(row):
        with pytest.raises(ft.InputError, match="still training"):
            resume(20)
        return True

    assert train(Tally(), Counter, 10, out="run", callback=intrude).summary["steps"] == 1
    before = checkpoint("run")
    with pytest.raises(ft.InputError, match="already holds a run"):
        train(Tally(), Counter, 10, out="run")
    assert_same_arrays(checkpoint("run"), before)
    Path("metrics.csv").write_text("mine")
    with pytest.raises(ft.InputError, match=r"metrics\.csv would be overwritten"):
        train(Tally(), Counter, 10, out=".")


@pytest.mark.fault("full disk")
def test_a_full_disk_leaves_the_last_checkpoint_and_resume_goes_on_from_it(monkeypatch):
    train(Tally(), Counter, 10, out="run", log_every=5)

    def fill_up(arrays, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(safetensors.numpy, "save_file", fill_up)
        with pytest.raises(ft.InputError, match=r"step-0+20.safetensors: No space left.*Free some"):
            resume(20)
    assert not list(FOLDER.path.rglob("*.partial"))
    assert ft.load("run", algo=Tally()).summary["steps"] == 10
    assert resume(20).policy.arrays["updates"] == 20
    assert [row["steps"] for row in metrics.read(FOLDER.metrics)] == [5, 10, 15, 20]


SPOILS = {
    "cut short": lambda data: data[:-9],
    "a value": lambda data: data[:-1] + b"\x07",
    "a total": lambda data: data.replace(b'steps\\": 10', b'steps\\": 11'),
    "a name": lambda data: data.replace(b"learner.seed", b"learner.sees"),
    "a type": lambda data: data.replace(b'"F32"', b'"I32"'),
}


@pytest.mark.parametrize("spoil", SPOILS.values(), ids=SPOILS)
def test_a_damaged_checkpoint_is_passed_over(spoil, capsys):
    train(Tally(), Counter, 10, out="run", checkpoint_seconds=0)
    before, newest = checkpoint("run"), max(FOLDER.checkpoints.iterdir())
    newest.write_bytes(spoil(newest.read_bytes()))
    resume(10)
    assert "is damaged" in capsys.readouterr().err
    assert_same_arrays(checkpoint("run"), before)
    assert len(list(FOLDER.checkpoints.iterdir())) == 2


@pytest.mark.parametrize("name", ["policy.safetensors", "summary.json"])
def test_resuming_mends_what_the_checkpoint_can_give_again(name):
    train(Tally(), Counter, 10, out="run")
    (FOLDER.path / name).write_text("{}")
    with pytest.raises(ft.InputError, match=f"{name} is damaged.*fulltilt resume"):
        ft.load("run", algo=Tally)
    resume(None)
    assert ft.load("run", algo=Tally).policy.arrays["updates"] == 10


def test_a_run_opens_and_goes_on_without_a_damaged_best_policy():
    train(Tally(), Counter, 10, out="run", eval_every=10)
    FOLDER.best_policy.write_text("cut")
    with pytest.warns(UserWarning, match="best_policy.safetensors is damaged"):
        assert ft.load("run", algo=Tally).summary["steps"] == 10
        resume(20)
    assert ft.load("run", algo=Tally).best().policy.arrays["updates"] == 20


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.fault("unsafe loading")
def test_a_pickle_is_refused_unopened():
    train(Tally(), Counter, 10, out="run")
    for path in FOLDER.path.rglob("*.safetensors"):
        path.write_bytes(pickle.dumps(np.array([Trap()])))
    for opening in (lambda: ft.load("run", algo=Tally()), lambda: resume(20)):
        with pytest.raises(ft.InputError, match="safetensors is damaged"):
            opening()
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"format": 2}', "Upgrade"), ("{", "damaged"), ("[1]", "damaged"), ("{}", "damaged")],
)
def test_a_config_that_cannot_be_read(text, message):
    FOLDER.path.mkdir()
    FOLDER.config.write_text(text)
    with pytest.raises(ft.InputError, match=message):
        ft.load("run")


@pytest.mark.fault("unsafe loading")
def test_a_compile_cache_that_others_can_write_to_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    home = private_cache()
    assert home.stat().st_mode & 0o777 == 0o700
    home.chmod(0o777)
    assert private_cache() is None


def test_a_damaged_sealed_file_is_written_again():
    old, new = ({f"sealed.{n}": np.arange(99) for n in names} for names in ("a", "ab"))
    folder = RunFolder(".")
    folder.write_checkpoint(1, old, {})
    folder.write_checkpoint(2, new, {})
    (folder.checkpoints / "sealed.b.safetensors").write_bytes(b"cut short")
    resumed = RunFolder(".")
    assert resumed.read_checkpoint(print)[0].keys() == old.keys()
    resumed.write_checkpoint(2, new, {})
    assert RunFolder(".").read_checkpoint(pytest.fail)[0].keys() == new.keys()
