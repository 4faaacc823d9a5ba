"""Spoiling files at random, and opening them under a cap on time and memory."""

import collections
import gzip
import io
import json
import random
import re
import resource
import shutil
import signal
import traceback
import warnings
import zipfile
from pathlib import Path

import forks
import h5py
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import fulltilt as ft

SECONDS, BYTES = 20, 3_000_000_000
ODD_VALUES = [
    None,
    True,
    "",
    "x",
    "../x",
    "a\0",
    "\ud800",
    -1,
    0,
    1,
    0.5,
    10**6,
    2**31,
    2**63,
    10**400,
]
ODD_VALUES += [1e308, float("nan"), float("inf"), [], [[]], [0], [-1], [10**9], ["x"], {}, {"x": 1}]
ODD_TEXTS = [*b'",;\t\n\r\0[]{}-.e\xff\\', b"nan", b"1e999", b"9" * 30, b"[" * 5000, b"", b"null"]


def spoiled_bytes(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 8])):
        # Headers and footers hold the structure.
        reach = chance.choice([64, 1024, len(data)])
        at = chance.choice([1, 1, -1]) * chance.randrange(reach + 1) % (len(data) + 1)
        span, odd = chance.choice([1, 2, 4, 8, 64]), chance.choice(ODD_TEXTS)
        match chance.randrange(8):
            case 0:
                del data[at:]
            case 1:
                data[at : at + span] = data[at : at + span] * chance.choice([0, 2, 100])
            case 2:
                data[at : at + span] = bytes([chance.choice([0, 0x7F, 0x80, 0xFF])]) * span
            case 3:
                data[at : at + 1] = odd if isinstance(odd, bytes) else [odd]
            case _:
                data[at : at + 1] = [x ^ 1 << chance.randrange(8) for x in data[at : at + 1]]
    return bytes(data)


def spoiled_value(value, chance):
    """One part of a JSON value is dropped or replaced."""
    if isinstance(value, str) and value.startswith("{"):
        return json.dumps(spoiled_value(json.loads(value), chance))
    if not (isinstance(value, dict | list) and value) or chance.random() < 0.08:
        return chance.choice(ODD_VALUES)
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if chance.random() < 0.1:
        del value[key]
    else:
        value[key] = spoiled_value(value[key], chance)
    return value


def spoiled_array(array, chance):
    array = np.asarray(array)
    flat = array.reshape(-1)
    choices = [flat[:0], flat[:-1], flat[:1].reshape(()), array[None], array[..., None], array.T]
    choices += [np.zeros((len(flat), 0)), np.zeros((0, 3)), np.full(array.shape, b"x")]
    choices += [np.full(array.shape, x) for x in (-1, 0, 2**62, 1e30, np.nan, 1j, True)]
    choices += [
        np.where(np.arange(array.size).reshape(array.shape) == 1, x, 0) for x in (9**9, -0.5)
    ]
    choices += [np.ones(array.shape, x) for x in ("f2", ">f8", "u8", "i1")]
    return chance.choice(choices)


def spoil(path, chance):
    """Most broken bytes fail a checksum, so half of the time the contents change in its place."""
    data = path.read_bytes()
    if chance.random() < 0.5:
        data = spoiled_bytes(data, chance)
    elif path.suffix == ".json":
        data = json.dumps(spoiled_value(json.loads(data), chance)).encode()
    elif path.suffix == ".jsonl":
        lines = data.decode().splitlines()
        at = chance.randrange(len(lines))
        lines[at] = spoiled_value(lines[at], chance)
        data = "\n".join(lines).encode()
    elif path.suffix == ".gz":
        data = gzip.compress(spoiled_bytes(gzip.decompress(data), chance))
    elif path.suffix in (".npz", ".zip"):
        data = _spoiled_archive(data, chance)
    elif path.suffix in (".h5", ".hdf5"):
        return _spoil_hdf5(path, chance)
    elif path.suffix in (".parquet", ".arrow"):
        return _spoil_table(path, chance)
    elif path.suffix == ".safetensors":
        end = 8 + int.from_bytes(data[:8], "little")
        header = json.dumps(spoiled_value(json.loads(data[8:end]), chance)).encode()
        data = len(header).to_bytes(8, "little") + header + data[end:]
    else:
        cells = re.split(rb"([,\n])", data)
        cells[chance.randrange(len(cells))] = ascii(chance.choice(ODD_VALUES)).encode()
        data = b"".join(cells)
    path.write_bytes(data)
    return None


def _spoiled_archive(data, chance):
    stream, old = io.BytesIO(), zipfile.ZipFile(io.BytesIO(data))
    chosen = chance.choice(old.namelist())
    with zipfile.ZipFile(stream, "w") as new:
        for name in old.namelist():
            member = old.read(name)
            if name == chosen and name.endswith(".npy") and chance.random() < 0.6:
                np.save(saved := io.BytesIO(), spoiled_array(np.load(io.BytesIO(member)), chance))
                member = saved.getvalue()
            elif name == chosen:
                member = spoiled_bytes(member, chance)
            new.writestr(name, member)
    return stream.getvalue()


def _spoil_hdf5(path, chance):
    with h5py.File(path, "r+") as file:
        file.visit((names := []).append)
        name = chance.choice(names)
        old = file[name][()] if isinstance(file[name], h5py.Dataset) else np.ones(3)
        del file[name]
        match chance.randrange(10):
            case 0:
                file.create_group(name)
            case 1:
                file.create_dataset(name, (10 ** chance.randrange(6, 13),), "f4", chunks=True)
            case 2:
                file[name] = file
            case kind if kind > 3:
                file[name] = spoiled_array(old, chance)


def _spoil_table(path, chance):
    is_parquet = path.suffix == ".parquet"
    table = (
        pq.read_table(path)
        if is_parquet
        else pa.ipc.open_file(io.BytesIO(path.read_bytes())).read_all()
    )
    at, odd = (
        chance.randrange(table.num_columns),
        [None, "x", b"\xff", -1, 2**62, 1e300, [], [[1]], {"x": 1}],
    )
    column = pa.array(
        [chance.choice([None, value, value]) for value in [chance.choice(odd)] * len(table)]
    )
    table = table.set_column(at, table.column_names[at], column)
    with (pq.ParquetWriter if is_parquet else pa.ipc.new_file)(path, table.schema) as writer:
        writer.write_table(table)


def outcomes(sound, opening, count):
    """Of `count` spoiled copies of a file or a folder. A crash or a hang is an outcome too."""
    found, case = collections.Counter(), forks.CONTEXT.RawValue("q", 0)
    while case.value < count:
        process = forks.started(_try_each, Path(sound), opening, case, count)
        process.join()
        if process.exitcode:
            found[f"case {case.value} ended with {process.exitcode}"] += 1
            case.value += 1
    return found + collections.Counter(Path("outcomes").read_text().splitlines())


def spoiled_copy(sound, case):
    chance, copy = random.Random(case), Path("spoiled", sound.name)
    shutil.rmtree(copy.parent, ignore_errors=True)
    copy.parent.mkdir()
    (shutil.copytree if sound.is_dir() else shutil.copy)(sound, copy)
    paths = sorted(x for x in copy.parent.rglob("*") if x.is_file() and x.stat().st_size)
    spoil(chance.choice(paths), chance)
    return copy


def _try_each(sound, opening, case, count):
    warnings.simplefilter("ignore")
    opening(sound)
    most = psutil.Process().memory_info().vms + BYTES
    resource.setrlimit(resource.RLIMIT_AS, (most, most))
    resource.setrlimit(resource.RLIMIT_FSIZE, (BYTES, BYTES))
    while case.value < count:
        copy, outcome = spoiled_copy(sound, case.value), "result"
        # With no handler this ends the process, even inside C.
        signal.alarm(SECONDS)
        try:
            opening(copy)
        except ft.InputError:
            outcome = "refusal"
        except Exception as error:
            ours = [
                x for x in traceback.extract_tb(error.__traceback__) if "/fulltilt/" in x.filename
            ]
            place = f"{Path(ours[-1].filename).name}:{ours[-1].lineno}" if ours else ""
            outcome = f"case {case.value} raised at {place}: {error!r:.200}"
        signal.alarm(0)
        with Path("outcomes").open("a") as file:
            print(outcome, file=file)
        case.value += 1


def read_dataset(path):
    ft.inspect(path)


def use_run(path):
    from fulltilt.runs import metrics

    run = ft.load(path)
    repr(run)
    spec = run.policy.task.observations
    run.actor().step(spec.join(spec.empty(1)))
    metrics.read(path / "metrics.csv")
    ft.doctor(path)
    run.dataset()


def use_group(path):
    group = ft.Group(path)
    repr(group)
    group.ranking()
    group.runs()
