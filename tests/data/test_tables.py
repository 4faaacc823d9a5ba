import csv
import gzip
import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fulltilt as ft
from fulltilt.data.io import limits
from fulltilt.data.io.tables import text

HEADER = ["episode", "step", "obs_0", "obs_1", "action", "reward", "terminated"]
ROWS = [
    ["a", 0, 0.5, -1.25, 1, 0.25, 0],
    ["a", 1, 1.5, 1200.5, 0, 1.5, 0],
    ["a", 2, 2.5, 3.0, 2, -2.0, 1],
    ["b", 0, 3.5, 4.0, 1, 4.0, 0],
    ["b", 1, 4.5, 5.0, 0, 8.0, 0],
]


def as_csv(rows, header=HEADER, **style):
    stream = io.StringIO()
    csv.writer(stream, **{"lineterminator": "\n"} | style).writerows([header, *rows])
    return stream.getvalue()


def load(content, **reading):
    Path("log").write_bytes(content if isinstance(content, bytes) else content.encode())
    return ft.Dataset.load("log", **reading)


def changed(column, change, rows=ROWS):
    i = HEADER.index(column)
    return [[*row[:i], change(row[i]), *row[i + 1 :]] for row in rows]


def without(*columns, rows=ROWS):
    kept = [i for i, name in enumerate(HEADER) if name not in columns]
    return as_csv([[row[i] for i in kept] for row in rows], [HEADER[i] for i in kept])


def listed(form):
    rows = [[*row[:2], form.format(*row[2:4]), *row[4:]] for row in ROWS]
    return as_csv(rows, [*HEADER[:2], "obs", *HEADER[4:]])


def as_parquet(records):
    stream = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), stream)
    return stream.getvalue()


def zipped(content):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("log.csv", content)
    return stream.getvalue()


def assert_as_written(data):
    assert data.observations.tolist() == [[0.5, -1.25], [1.5, 1200.5], [2.5, 3], [3.5, 4]]
    assert data.next_observations[[0, 1, 3]].tolist() == [[1.5, 1200.5], [2.5, 3], [4.5, 5]]
    assert data.actions.tolist() == [1, 0, 2, 1]
    assert data.rewards.tolist() == [0.25, 1.5, -2, 4]
    assert data.terminations.tolist() == [0, 0, 1, 0]
    assert data.truncations.tolist() == [0, 0, 0, 1]
    assert data.episode_returns.tolist() == [-0.25, 12]


CLEAN = as_csv(ROWS)
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
NESTED = [
    {k: v for k, v in r.items() if "obs" not in k} | {"obs": row[2:4]}
    for r, row in zip(RECORDS, ROWS, strict=True)
]
SAVED = {
    "clean": CLEAN,
    "semicolons and decimal commas": as_csv(ROWS, delimiter=";").replace(".", ","),
    "quoted decimal commas": as_csv(ROWS, quoting=csv.QUOTE_ALL).replace(".", ","),
    "tabs": as_csv(ROWS, delimiter="\t"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 with no mark": CLEAN.encode("utf-16-le"),
    "UTF-32": CLEAN.encode("utf-32"),
    "colour codes": as_csv(changed("episode", "\x1b[32m{}\x1b[0m".format)),
    "ragged rows": CLEAN.replace("0\n", "0,\n").replace("\nb", "\n# next\nb", 1),
    "aligned with spaces": as_csv(ROWS, delimiter=" ").replace(" 1", "   1"),
    "Windows": as_csv(changed("episode", "é{}".format), lineterminator="\r\n").encode("cp1252"),
    "odd spaces": as_csv(changed("episode", "u {}".format)).replace("u a", "u\xa0a", 1),
    "old Mac": as_csv(ROWS, lineterminator="\r"),
    "capitals": as_csv(ROWS, [name.upper().replace("_", " ") for name in HEADER]),
    "blank rows": "\n" + CLEAN.replace("\nb", "\n\n,,,,,,\nb") + "\n\n",
    "title": "Plant 7, March\nExported by the historian\n\n" + CLEAN,
    "separator hint": "sep=;\n" + as_csv(ROWS, delimiter=";"),
    "units": as_csv([["", "", "bar", "°C", "", "EUR", ""], *ROWS]),
    "spaces": CLEAN.replace(",", ", "),
    "TRUE and FALSE": as_csv(changed("terminated", lambda x: str(bool(x)).upper())),
    "only endings marked": as_csv(changed("terminated", lambda x: x or "")),
    "thousands": as_csv(changed("obs_1", "{:,}".format)),
    "whole floats": as_csv(changed("action", float)),
    "index column": as_csv([[i, *row] for i, row in enumerate(ROWS)], ["", *HEADER]),
    "columns reversed": as_csv([row[::-1] for row in ROWS], HEADER[::-1]),
    "header repeated": as_csv([*ROWS[:3], HEADER, *ROWS[3:]]),
    "interleaved": as_csv([ROWS[i] for i in (0, 3, 1, 4, 2)]),
    "shuffled": as_csv([ROWS[i] for i in (2, 4, 0, 3, 1)]),
    "dates": as_csv(changed("step", lambda x: f"{13 + x}/03/2024")).replace("step", "date"),
    "no identifier": without("episode"),
    "no identifier or step": without("episode", "step"),
    "JSON lists": listed("[{}, {}]"),
    "NumPy lists": listed("[ {}  {}]"),
    "array reprs": listed("array([{}, {}], dtype=float32)"),
    "gzip": gzip.compress(CLEAN.encode()),
    "zip": zipped(CLEAN),
    "JSON lines": "\n".join(map(json.dumps, NESTED)),
    "JSON list": json.dumps(RECORDS, indent=1),
    "Parquet": as_parquet(RECORDS),
    "Parquet lists": as_parquet(NESTED),
}


@pytest.mark.parametrize("way", SAVED)
def test_every_ordinary_way_of_saving_gives_the_same_dataset(way):
    assert_as_written(load(SAVED[way]))


@given(st.integers(1, 200))
def test_where_chunks_end_does_not_matter(size):
    content = as_csv(changed("episode", 'line\n"{}"'.format))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "_CHUNK_CHARACTERS", size)
        assert_as_written(load(content))


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("head_bytes", [*range(150, 175), 1000])
def test_accents_survive_wherever_the_head_of_the_file_ends(encoding, head_bytes, monkeypatch):
    monkeypatch.setattr(text, "_HEAD_BYTES", head_bytes)
    rows = [[i, ["arrêt", "Höhe", "5 €"][i % 3], 1] for i in range(30)]
    data = load(as_csv(rows, ["obs_0", "action", "reward"]).encode(encoding))
    assert data.action_spec.labels == (("5 €", "arrêt", "Höhe"),)


def test_shards_are_read_by_number_and_an_episode_may_span_them():
    Path("shards").mkdir()
    for number, rows in ((2, ROWS[:2]), (10, ROWS[2:])):
        Path(f"shards/part-{number}.csv").write_text(without("step", rows=rows))
    assert_as_written(ft.Dataset.load("shards"))


def test_flags_name_the_columns_and_guesses_are_told():
    content = as_csv(ROWS, ["unit", "n", "temp a", "temp b", "valve", "profit", "tripped"])
    with pytest.raises(ft.InputError, match=r"which column holds the action.*--action-columns"):
        load(content)
    names = {"action_columns": "valve", "reward_column": "Profit", "terminated_column": "tripped"}
    data = load(content, **names, episode_columns="unit", observation_columns="temp*")
    assert_as_written(data)
    assert "Left out: n." in data.notes
    assert "observation: obs_0, obs_1" in load(CLEAN).notes[0]


def test_with_no_end_flag_episodes_are_cut_short_unless_told():
    assert load(without("terminated")).truncations.tolist() == [0, 1, 1]
    assert load(without("terminated"), endings="terminated").terminations.tolist() == [
        0,
        0,
        1,
        0,
        1,
    ]


def test_a_lone_done_at_the_greatest_length_is_a_time_limit():
    rows = [[i, i % 2, 1, i in (2, 5, 7)] for i in range(8)]
    data = load(as_csv(rows, ["obs_0", "action", "reward", "done"]))
    assert data.observations[data.terminations].tolist() == [[7]]
    assert data.next_observations[data.truncations].tolist() == [[2], [5]]


def test_a_row_with_no_action_is_the_final_observation():
    data = load(as_csv([*ROWS, ["b", 2, 5.5, 6, "", "", ""]]))
    assert (len(data), data.next_observations[-1].tolist()) == (5, [5.5, 6])


def test_rewards_logged_a_row_late_can_be_moved():
    data = load(CLEAN, reward_shift=True)
    assert (data.rewards.tolist(), data.terminations.tolist()) == ([1.5, -2, 8], [0, 1, 0])


def test_text_actions_keep_their_labels():
    data = load(as_csv(changed("action", ["shut", "=open", "Hold"].__getitem__)))
    assert data.action_spec.labels == (("=open", "Hold", "shut"),)
    assert data.actions.tolist() == [0, 2, 1, 0]


def test_a_bad_row_can_be_skipped_and_its_neighbours_are_not_joined():
    rows = [[i if i != 2 else -9999, i % 2, 1] for i in range(6)]
    data = load(as_csv(rows, ["obs_0", "action", "reward"]), missing="-9999", skip_bad_rows=True)
    assert np.hstack([data.observations, data.next_observations]).tolist() == [
        [0, 1],
        [3, 4],
        [4, 5],
    ]


def test_probabilities_are_those_of_the_logged_action():
    rows = [[*row, "[0.5, 0.3, 0.2]"] for row in ROWS]
    data = load(as_csv(rows, [*HEADER, "action_probabilities"]))
    assert np.exp(data.log_probabilities) == pytest.approx([0.3, 0.5, 0.2, 0.3])
    assert_as_written(data)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("4.5", "Bad"), "row 6, column 'obs_0' holds 'Bad'"),
        (CLEAN.replace("4.5", ""), "row 6, column 'obs_0' is empty"),
        (CLEAN.replace("4.5", "1e300"), "row 6, column 'obs_0' .* not finite"),
        ("Title\n\n" + CLEAN.replace("8.0", "inf"), "row 8, column 'reward'"),
        (CLEAN[:-7], "row 6 has 5 cells and ends at column 'action'"),
        (CLEAN.replace("4.5", "4,5"), "row 6 has 8 cells"),
        (CLEAN.replace("-2.0,1", "-2.0,7"), "row 4, column 'terminated' holds 7"),
        (listed("[{}, {}]").replace("3.5, ", ""), "row 5, column 'obs' .* not a list of 2"),
        (CLEAN.replace("obs_1", "rew"), "which holds the reward: 'rew' or 'reward'"),
        (CLEAN.replace("obs_1", "obs_0"), "2 columns are called 'obs_0'"),
        ("obs_0;action;reward\n1,234;0;1\n2;1;1\n", "decimal mark, or does it group thousands"),
        (as_csv(changed("action", ["on", "ON", "off"].__getitem__)), "Are they one action"),
        (
            as_csv(changed("step", "0{}/02/2024".format, changed("step", lambda x: x + 1))),
            "day or the month",
        ),
        (as_csv([]), "no rows of data"),
        (as_csv(changed("action", ["on", "on.", "off"].__getitem__)), "Are they one action"),
        ("# Exported\n" + SAVED["JSON lines"], "text above its first line of JSON"),
        ("# Exported\n" + SAVED["JSON list"], "text above its first line of JSON"),
        ("# inside temp outside action reward\n1 2 0 1\n3 4 1 1\n", "row 2 has 4 cells"),
        ("", "empty"),
        (b"\x80\x04K\x01.", "a pickle is never opened"),
        (as_parquet(RECORDS)[:-20], "damaged or cut short"),
        (SAVED["JSON lines"][:-5], "row 5, column .* not valid JSON"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_broken_or_ambiguous_file_is_refused_by_place(content, message):
    with pytest.raises(ft.InputError, match=message):
        load(content)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: '{"obs": ' + "[" * 100_000, "levels of nesting"),
        (lambda: "action,reward," + "x," * limits.COLUMNS + "\n1,2\n", "columns"),
        (lambda: CLEAN + "x" * 3 * limits.ROW_BYTES, "bytes in one row"),
    ],
)
def test_a_file_past_a_limit_is_refused(make, message):
    with pytest.raises(ft.InputError, match=f"more than .* {message}"):
        load(make())


def test_text_may_not_unpack_without_end(monkeypatch):
    monkeypatch.setattr(limits, "EXPANSION_FLOOR", 1000)
    with pytest.raises(ft.InputError, match="once unpacked"):
        load(gzip.compress(CLEAN.encode() + b"\n" * 1_000_000))
