"""From one table, or several shards of one, to a log."""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np

from fulltilt.core.errors import InputError
from fulltilt.core.spaces import ObservationSpec, Part
from fulltilt.data import continuity, roles, storage
from fulltilt.data.log import Log
from fulltilt.data.reading import Reading
from fulltilt.data.tables import cells, logged_actions, ordering
from fulltilt.data.tables.gathering import Gathered
from fulltilt.data.tables.table import Table

_FLAGS = ("terminated", "truncated", "done")


def read(shards: Mapping[str, Callable[[Reading], Table]], reading: Reading) -> Log:
    first, found, gathered = _gather(shards, reading)
    notes = [*first.notes, *found.notes] + [f"Read {len(shards):,} files."] * (len(shards) > 1)
    values, ids = gathered.arrays(), gathered.ids()
    finals = np.isnan(values["action"]).all(1) & ("next_observation" not in values)
    clocks = [
        ordering.clock(name, gathered.clock(name), roles.is_counter(name), gathered.place)
        for name in (found.order, found.time)
        if name
    ]
    keys = ids | {clock.name: np.where(finals, 0, clock.values) for clock in clocks}
    for name, key in keys.items():
        if np.isnan(key).any():
            raise InputError(
                f"{gathered.place(int(np.isnan(key).argmax()))}, column {name!r} is empty, so the "
                "row has no place in an episode. Fill it in, or remove the row."
            )
    group, *more = ids.values() if ids else [gathered.files()]
    if more:
        group = np.unique(np.stack([group, *more], axis=1), axis=0, return_inverse=True)[1].ravel()
    order, breaks = ordering.arranged(group, clocks, notes)

    flags = {
        role: _flags(role, values.pop(role)[:, 0], finals, gathered)
        for role in _FLAGS
        if role in values
    }
    marked = np.logical_or.reduce([breaks & False, *(x[order] == 1 for x in flags.values())])
    if ids or flags or clocks:
        # A row with no action is a final observation only where its episode ends anyway.
        finals[order] &= (breaks | marked | np.roll(marked, 1)) & ~np.roll(breaks, 1)
    finals &= reading.reward_shift | (np.nan_to_num(values["reward"][:, 0]) == 0)
    if reading.reward_shift:
        values["reward"][order[np.roll(breaks | marked, 1)]] = 0
    bad = _bad_rows(
        values | {role: x[:, None] for role, x in flags.items()}, finals, gathered, reading
    )
    if bad.any():
        notes.append(f"Skipped {bad.sum():,} rows with unusable cells, and cut episodes there.")
        breaks = (breaks | np.roll(bad[order], -1))[~bad[order]]
        order = order[~bad[order]]
    if finals[order].all():
        raise InputError("no row has both an observation and an action. Check the columns.")
    if finals.any():
        notes.append(f"Took {finals.sum():,} rows with no action for final observations.")
    acted = order[~finals[order]]
    actions, action_spec, chances = logged_actions.read(values, acted, gathered, reading, notes)

    def rows(role: str) -> np.ndarray:
        array = values.pop(role)
        in_order = len(order) == len(array) and (np.diff(order) > 0).all()
        return array if in_order else storage.take(array, order)

    terminated, truncated, done = (
        flags[role][order] == 1 if role in flags else None for role in _FLAGS
    )
    is_coach = {"all_action_probabilities", "episode_id", "state_feature_0"} <= {
        *map(roles.plain, first.names)
    }
    by_length = is_coach and not flags
    said = notes if reading.endings == "auto" and not by_length else []
    terminations, ended, mixed = roles.endings(terminated, truncated, done, breaks, said)
    columns = tuple((name, gathered.widths.get(name, 1)) for name in found.observation)
    part = Part((), "real", (sum(width for _, width in columns),))
    maker = "Coach " if is_coach else "RLlib " * ({"eps_id", "new_obs"} <= {*first.names})
    log = Log(
        format=maker + first.format,
        observations=rows("observation"),
        next_observations=rows("next_observation") if found.next_observation else None,
        actions=actions[order],
        rewards=np.nan_to_num(rows("reward")),
        terminations=ended if by_length else terminations,
        truncations=ended,
        finals=finals[order],
        log_probabilities=None if chances is None else chances[order],
        observation_spec=ObservationSpec((part,), columns),
        action_spec=dataclasses.replace(action_spec, columns=tuple(found.action)),
        mixed_endings=mixed or by_length,
        notes=notes,
    )
    return continuity.cut_at_jumps(log)


def _gather(
    shards: Mapping[str, Callable[[Reading], Table]], reading: Reading
) -> tuple[Table, roles.Roles, Gathered]:
    result = None
    for number, (name, opener) in enumerate(shards.items()):
        try:
            table = opener(reading)
            if table.names:
                result = result or _begin(table, reading)
                result[2].add(table, name, number)
        except InputError as error:
            raise InputError(f"{name}: " * bool(name) + str(error)) from error
    if result is None or not result[2].rows:
        raise InputError("it has no rows of data. Save it again.")
    return result


def _begin(table: Table, reading: Reading) -> tuple[Table, roles.Roles, Gathered]:
    def content(name: str) -> roles.Content:
        # With no whole row to go by, reading on finds what is wrong.
        return cells.content(table.sample[name]) if len(table.sample[name]) else "number"

    found = roles.assign(table.names, reading, content)
    if found.log_probability:
        found.probability = None
    return table, found, Gathered(found, table, reading)


def _flags(role: str, values: np.ndarray, finals: np.ndarray, gathered: Gathered) -> np.ndarray:
    wrong = (values != 0) & (values != 1) & ~np.isnan(values)
    if wrong.any():
        row, name = int(wrong.argmax()), gathered.column_of(role, 0)
        raise InputError(
            f"{gathered.place(row)}, column {name!r} holds {values[row]:g}, which is neither true "
            "nor false. Correct it, or leave the column out with --ignore-columns."
        )
    # Some logs mark only the endings, and leave every other cell empty.
    return np.where(np.isnan(values) & (finals | ~(values == 0).any()), 0, values)


def _bad_rows(
    values: dict[str, np.ndarray], finals: np.ndarray, gathered: Gathered, reading: Reading
) -> np.ndarray:
    bad = np.zeros(len(finals), bool)
    for role, array in values.items():
        for piece in () if "probability" in role else storage.pieces(array.shape):
            if not (empty := np.isnan(array[piece])).any():
                continue
            empty &= ~finals[piece, None] | (role == "observation")
            if empty.any() and not reading.skip_bad_rows:
                row, value = np.argwhere(empty)[0].tolist()
                name = gathered.column_of(role, value)
                raise cells.bad_cell(gathered.place(piece.start + row), name, "is empty or NaN")
            bad[piece] |= empty.any(1)
    return bad
