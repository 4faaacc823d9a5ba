"""From one table, or several shards of one, to a log."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np
import pyarrow as pa

from fulltilt.core.errors import InputError
from fulltilt.core.spaces import ObservationSpec, Part
from fulltilt.data import continuity, episodes, roles, row_numbers, storage
from fulltilt.data.log import Log
from fulltilt.data.reading import Reading
from fulltilt.data.tables import bad_rows, cells, clocks, clues, logged_actions, ordering
from fulltilt.data.tables.gathering import Gathered
from fulltilt.data.tables.table import Table

Shards = Mapping[str, Callable[[Reading], Table]]

_FLAGS = ("terminated", "truncated", "done")


def read(shards: Shards, reading: Reading) -> Log:
    first, found, gathered = _gather_numbers(shards, reading)
    notes = [*first.notes, *found.notes] + [f"Read {len(shards):,} files."] * (len(shards) > 1)
    values, ids = gathered.arrays(), gathered.ids()
    finals = np.isnan(values["action"]).all(1) & ("next_observation" not in values)
    flags = {
        role: _flags(role, values.pop(role)[:, 0], finals, gathered, reading)
        for role in _FLAGS
        if role in values
    }
    marked = np.logical_or.reduce([finals & False, *(x == 1 for x in flags.values())])
    columns = tuple((name, gathered.widths.get(name, 1)) for name in found.observation)
    arranged = _arrange(
        found,
        gathered,
        ids,
        dict(row_numbers.single_columns(columns, values["observation"])),
        finals,
        marked,
        reading,
    )
    order, breaks, marked = arranged.order, arranged.breaks, marked[arranged.order]
    notes, warnings = notes + arranged.notes, arranged.warnings

    closing = np.zeros(len(order), bool)
    if ids or flags or found.order or found.time:
        # A row with no action is a final observation only where its episode ends anyway.
        finals[order] &= (breaks | marked | np.roll(marked, 1)) & ~np.roll(breaks, 1)
        closing = finals[order]
    finals &= reading.reward_shift | (np.nan_to_num(values["reward"][:, 0]) == 0)
    if reading.reward_shift:
        # No action comes before an episode's first row. A final row after a flag is not one.
        values["reward"][order[np.roll(breaks | marked, 1) & ~finals[order]]] = 0
    if "next_observation" in values and reading.endings in ("auto", "terminated"):
        _fill_after_terminations(values, flags.get("terminated", finals) == 1)
    # A closing row with no action is its episode's last, even after the flag or with a reward.
    closing |= finals[order]
    ends = ((breaks & ~arranged.cuts) | marked | closing) & ~np.roll(closing, -1)
    ends[-1] = True
    terminal = marked & (flags["truncated"][order] != 1 if "truncated" in flags else True)
    skipped = bad_rows.to_skip(
        values | {role: x[:, None] for role, x in flags.items()},
        bad_rows.Rows(order, ends, terminal, finals[order]),
        gathered,
        reading,
        warnings,
    )
    cuts = (arranged.cuts | np.roll(skipped, -1)) & ~ends & ~marked
    ages = episodes.times(ends | (breaks & (arranged.missing == 0)), arranged.missing)
    if skipped.any():
        notes.append(f"Skipped {skipped.sum():,} rows with unusable cells, and cut episodes there.")
        breaks = breaks | np.roll(skipped, -1)
        order, breaks, cuts, ages = (x[~skipped] for x in (order, breaks, cuts, ages))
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
        unmarked_endings=not flags and not by_length,
        cuts=cuts,
        earlier_steps=ages - episodes.times(ended | finals[order]),
        notes=notes,
        warnings=warnings,
    )
    return continuity.cut_at_jumps(log, are_resets=not ids)


def _arrange(
    found: roles.Roles,
    gathered: Gathered,
    ids: dict[str, np.ndarray],
    observed: dict[str, np.ndarray],
    finals: np.ndarray,
    marked: np.ndarray,
    reading: Reading,
) -> ordering.Arrangement:
    """Puts the rows in order, and checks the result against the other columns."""
    spare = gathered.spare()
    for name, key in ids.items():
        _require_filled(name, key, gathered)
    group, *more = ids.values() if ids else [gathered.files()]
    if more:
        group = np.unique(np.stack([group, *more], axis=1), axis=0, return_inverse=True)[1].ravel()
    times = [_clock(name, gathered, spare, group) for name in (found.order, found.time) if name]
    for clock in times:
        _require_filled(clock.name, np.where(finals, 0, clock.values), gathered)
    rows = ordering.arranged(group, times, marked, list(ids), reading)
    others = [*clues.of_columns(spare), *(clues.Clue(*item) for item in observed.items())]
    try:
        if not ids and not found.next_observation:
            rows.warnings += clues.check_units(others, rows, marked)
        if rows.problem:
            raise InputError(rows.problem)
        rows.warnings += clues.check_order(others, rows, marked, reading, has_ids=bool(ids))
    except InputError as question:
        if not found.next_observation:
            raise
        # Each row is a whole transition, so only the episodes and their returns are in doubt.
        rows.warnings.append(f"Episodes and returns may be wrong: {question}")
    rows.warnings += _about_flags(marked[rows.order], rows.together & bool(ids))
    if len(found.observation) > 1 and not reading.observation_columns:
        rows.warnings += clues.check_observed(observed, rows, marked[rows.order], reading)
    return rows


def _require_filled(name: str, key: np.ndarray, gathered: Gathered) -> None:
    if np.isnan(key).any():
        raise InputError(
            f"{gathered.place(int(np.isnan(key).argmax()))}, column {name!r} is empty, so the "
            "row has no place in an episode. Fill it in."
        )


def _clock(
    name: str, gathered: Gathered, spare: dict[str, pa.Array], group: np.ndarray
) -> clocks.Clock:
    """A time of day is joined to the table's column of dates, if any episode spans two."""
    clock = clocks.clock(name, gathered.clock(name), roles.is_counter(name), gathered.place)
    for other, column in spare.items():
        if clock.of_day and roles.plain(other) in ("date", "day") and cells.holds_times(column):
            days = pa.table({"group": group, "date": column}).drop_null()
            if len(days.group_by(["group", "date"]).aggregate([])) > len(np.unique(group)):
                return clocks.on_date(clock, clocks.clock(other, column, False, gathered.place))
    return clock


def _gather_numbers(shards: Shards, reading: Reading) -> tuple[Table, roles.Roles, Gathered]:
    """Only a whole column shows whether it holds text, so the table may be read twice."""
    first, found, gathered = _gather(shards, reading, ())
    if categories := gathered.categories():
        first, found, gathered = _gather(shards, reading, categories)
    for name, word in gathered.categories().items():
        alone = len(found.observation) == 1
        raise InputError(
            f"column {name!r} is in the observation, but holds text such as {word[:40]!r}. Write "
            f"it as numbers{'' if alone else f', or leave it out with {reading.ignoring(name)}'}."
        )
    return first, found, gathered


def _gather(
    shards: Shards, reading: Reading, texts: Collection[str]
) -> tuple[Table, roles.Roles, Gathered]:
    result = None
    for number, (name, opener) in enumerate(shards.items()):
        try:
            table = opener(reading)
            if table.names:
                result = result or _begin(table, reading, texts)
                result[2].add(table, name, number)
        except InputError as error:
            raise InputError(f"{name}: " * bool(name) + str(error)) from error
    if result is None or not result[2].rows:
        raise InputError("it has no rows of data. Save it again.")
    return result


def _begin(
    table: Table, reading: Reading, texts: Collection[str]
) -> tuple[Table, roles.Roles, Gathered]:
    passed_over: dict[str, roles.Content] = {}

    def content(name: str) -> roles.Content:
        sample = table.sample[name]
        # With no whole row to go by, reading on finds what is wrong.
        kind = "text" if name in texts else cells.content(sample) if len(sample) else "number"
        if kind == "number":
            numbers = cells.Cells(str, table.decimal, reading, {}).numbers(name, sample)
            if row_numbers.numbers_rows(name, numbers, is_first=name == table.names[0]):
                kind = "row number"
        passed_over[name] = kind
        return kind

    found = roles.assign(table.names, reading, content)
    if found.log_probability:
        found.probability = None
    for kind, why in (("text", "they hold text"), ("row number", "they number the rows")):
        names = [n for n, x in passed_over.items() if x == kind and n in found.unused]
        if names:
            found.notes.append(f"These are not observed, as {why}: {roles.listed(names)}.")
    return table, found, Gathered(found, table, reading, clues.worth_reading(table, found))


def _flags(
    role: str, values: np.ndarray, finals: np.ndarray, gathered: Gathered, reading: Reading
) -> np.ndarray:
    name, remedy = gathered.column_of(role, 0), "Write 1 where an episode ends so, and 0 elsewhere."
    wrong = (values != 0) & (values != 1) & ~np.isnan(values)
    if wrong.any():
        # Leaving out a column that does mark endings would lose them.
        if wrong.mean() > 0.5 and not getattr(reading, f"{role}_column"):
            remedy += f" If it does not mark endings, leave it out with {reading.ignoring(name)}."
        row = int(wrong.argmax())
        raise InputError(
            f"{gathered.place(row)}, column {name!r} holds {values[row]:g}, which is neither true "
            f"nor false. {remedy}"
        )
    # Some logs mark only the endings, and leave every other cell empty.
    only_endings = not (values == 0).any()
    if only_endings and name in gathered.faults:
        raise InputError(f"{gathered.faults[name]}. {remedy}")
    return np.where(np.isnan(values) & (finals | only_endings), 0, values)


def _about_flags(marked: np.ndarray, together: np.ndarray) -> Iterator[str]:
    repeated = marked & together & np.roll(marked, -1)
    if not marked.all() and repeated.sum() > max(marked.sum() / 2, 2):
        yield (
            f"An ending flag stays set over consecutive rows of an episode, so {repeated.sum():,} "
            "rows became episodes of one step. If it describes the whole episode, set it only on "
            "the last row."
        )


def _fill_after_terminations(values: dict[str, np.ndarray], terminated: np.ndarray) -> None:
    """Nothing follows a termination, so its own observation stands in for a blank next one."""
    seen, following, rows = (
        values["observation"],
        values["next_observation"],
        terminated.nonzero()[0],
    )
    if seen.shape == following.shape:
        for piece in storage.pieces((len(rows), seen.shape[1])):
            blank = rows[piece][np.isnan(following[rows[piece]]).all(1)]
            following[blank] = seen[blank]
