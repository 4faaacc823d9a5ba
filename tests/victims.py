"""Runs for `test_killing.py` to kill."""

import os
import signal
from pathlib import Path

from toys import Counter, Tally, train

import fulltilt as ft
from fulltilt.runs.folder import RunFolder
from fulltilt.system import files


def go_on(folder, steps, callback=None, checkpoint_seconds=0):
    if RunFolder(folder).has_begun:
        options = {"source": Counter, "algo": Tally, "quiet": True}
        return ft.resume(folder, steps=steps, callback=callback, **options)
    options = {"log_every": 5, "eval_every": 20, "eval_episodes": 1, "callback": callback}
    return train(
        Tally(), Counter, steps, out=folder, checkpoint_seconds=checkpoint_seconds, **options
    )


def train_for_ever(begun, training, passed):
    """`passed` is given each row's steps at the next row, by when they have been saved."""
    rows = []

    def note(row):
        passed.value = max([passed.value, *rows[-1:]])
        rows.append(row["steps"])
        training.release()

    begun.release()
    go_on("run", 10**9, note)


def die_before(name):
    replace = Path.replace

    def replace_or_die(path, target):
        if target.name.startswith(name):
            os.kill(os.getpid(), signal.SIGKILL)
        return replace(path, target)

    Path.replace = replace_or_die
    go_on("run", 20)


def die_while_writing(name):
    """As safetensors would, with a file of a random name beside its target."""
    save = files.safetensors.numpy.save_file

    def save_or_die(arrays, path, metadata):
        if name in path.name:
            path.with_name(".tmpRaNd0m").write_bytes(b"half")
            os.kill(os.getpid(), signal.SIGKILL)
        save(arrays, path, metadata)

    files.safetensors.numpy.save_file = save_or_die
    go_on("run", 40)
