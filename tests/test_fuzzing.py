"""Whatever has happened to a file, opening it gives a result or an InputError."""

import base64
import gzip
import json
import pickle
import shutil
import zipfile
from pathlib import Path

import fuzzing
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces

from fulltilt.data.io.formats import minari_spaces

RELEASED = Path(__file__).parent / "released" / "format-1"
STEPS = np.arange(12)
ARRAYS = {
    "observations": np.float32(np.stack([STEPS, STEPS % 5], axis=1) / 4),
    "actions": STEPS % 3,
    "rewards": np.float32(STEPS % 4),
    "terminals": STEPS % 6 == 5,
}
COLUMNS = {"episode": STEPS // 6, "step": STEPS % 6, "propensity": np.full(12, 0.25), **ARRAYS}
COLUMNS = {name: column.tolist() for name, column in COLUMNS.items()}
RECORDS = pa.table(COLUMNS).to_pylist()
CSV = "\n".join(
    ",".join(f'"{x}"' if isinstance(x, list) else str(x) for x in row)
    for row in [COLUMNS, *map(dict.values, RECORDS)]
)

# No column has the usual name of an episode or a step, so the others are searched for clues.
UNTIDY = pa.table(
    {
        "stay_id": STEPS // 6,
        "charttime": [f"2024-03-01 {hour:02}:00" for hour in STEPS],
        "sex": ["FM"[x] for x in STEPS // 6],
        "visit": STEPS % 6,
        **{name: COLUMNS[name] for name in ("actions", "rewards", "terminals")},
    }
)


def hdf5(arrays):
    def write(path):
        with h5py.File(path, "w") as file:
            for name, array in arrays.items():
                file.create_dataset(
                    name, data=array, compression="gzip" if name == "rewards" else None
                )

    return write


def arrow(path, table=None):
    table = table or pa.table(COLUMNS)
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table)


def zipped(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("log.csv", CSV)


def minari_in_arrow(path):
    (path / "0").mkdir(parents=True)
    declared = {"observation_space": spaces.Box(0, 9, (2,)), "action_space": spaces.Discrete(3)}
    metadata = {name: json.dumps(minari_spaces.described(x)) for name, x in declared.items()}
    (path / "metadata.json").write_text(json.dumps(metadata))
    arrow(path / "0" / "part-0.arrow", pa.table(COLUMNS | {"terminations": COLUMNS["terminals"]}))


def rllib(path):
    frame = pa.compress(pickle.dumps(ARRAYS["observations"]), "lz4", asbytes=True)
    packed = base64.b64encode(frame).decode()
    batch = {"type": "SampleBatch", "eps_id": COLUMNS["episode"], "obs": packed, "new_obs": packed}
    path.write_text(json.dumps(batch | {x: COLUMNS[x] for x in ("actions", "rewards")}))


EPISODE = {f"{x}_0": ARRAYS[x] for x in ("observations", "actions", "rewards")}
WRITERS = {
    "log.csv": lambda path: path.write_text(CSV),
    "log.csv.gz": lambda path: path.write_bytes(gzip.compress(CSV.encode(), mtime=0)),
    "log.zip": zipped,
    "log.json": lambda path: path.write_text(json.dumps(RECORDS)),
    "log.jsonl": lambda path: path.write_text("\n".join(map(json.dumps, RECORDS))),
    "rllib.jsonl": rllib,
    "log.parquet": lambda path: pq.write_table(pa.table(COLUMNS), path),
    "untidy.parquet": lambda path: pq.write_table(UNTIDY, path),
    "untidy.csv": lambda path: UNTIDY.to_pandas().to_csv(path),
    "log.arrow": arrow,
    "log.npz": lambda path: np.savez_compressed(path, **ARRAYS, propensity=COLUMNS["propensity"]),
    "d4rl.h5": hdf5(ARRAYS | {"next_observations": ARRAYS["observations"], "timeouts": STEPS == 8}),
    "d3rlpy-1.h5": hdf5(
        ARRAYS | {"episode_terminals": ARRAYS["terminals"], "discrete_action": True}
    ),
    "d3rlpy-2.h5": hdf5(EPISODE | {"columns": [b"x"], "num_episodes": 1, "terminated_0": True}),
    "minari": lambda path: shutil.copytree(RELEASED / "dataset", path),
    "minari-arrow": minari_in_arrow,
}


def assert_only_results_and_refusals(found):
    others = sorted(found.keys() - {"result", "refusal"}, reverse=True)
    if kinds := {x.split(maxsplit=2)[2][:50]: x for x in others}:
        pytest.fail("\n".join(kinds.values()), pytrace=False)
    assert min(found["result"], found["refusal"]) > 0


@pytest.mark.parametrize("name", WRITERS)
def test_a_dataset(name, thorough):
    WRITERS[name](Path(name))
    found = fuzzing.outcomes(name, fuzzing.read_dataset, 1500 if thorough else 80)
    assert_only_results_and_refusals(found)


@pytest.mark.parametrize("name", ["dqn", "rainbow", "group"])
@pytest.mark.every(3)
def test_a_run_folder(name, thorough):
    opening = fuzzing.use_group if name == "group" else fuzzing.use_run
    assert_only_results_and_refusals(
        fuzzing.outcomes(RELEASED / name, opening, 200 if thorough else 30)
    )
