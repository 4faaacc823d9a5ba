"""From a log's rows to checked transitions. Every format passes through here."""

import dataclasses
from typing import Any

import numpy as np

from fulltilt.core.errors import InputError
from fulltilt.core.spaces import ObservationSpec, Part, Parts
from fulltilt.data import action_specs, arrays, episodes, last_rewards, limits, row_numbers, storage
from fulltilt.data.log import Log
from fulltilt.data.reading import Reading


def transitions(log: Log, reading: Reading) -> dict[str, Any]:
    """The fields of a `Dataset`."""
    reward = arrays.column("rewards", log.rewards).astype(np.float32)
    rows, notes = len(reward), list(log.notes)
    limits.require(rows, limits.ROWS, "rows", "Use fewer episodes.")
    action = arrays.numeric("actions", log.actions, rows)
    action_spec = log.action_spec or action_specs.by_type(action, reading)
    action = arrays.actions_within(action, action_spec)
    spec = log.observation_spec or ObservationSpec.of(arrays.observation_space_of(log.observations))
    seen = arrays.observation_parts("observations", log.observations, spec, rows)
    if log.observation_columns and spec.parts[0].shape == (spec.size,):
        spec = dataclasses.replace(spec, columns=log.observation_columns)
        log.warnings += [
            f"Column {name!r} looks like a row number or a timestamp. If it is one, drop it from "
            "the observations."
            for name, values in row_numbers.single_columns(spec.columns, seen[0])
            if row_numbers.is_suspect(name, values)
        ]
    if len(log.action_columns) == action_spec.size:
        action_spec = dataclasses.replace(action_spec, columns=log.action_columns)

    terminated = arrays.flags("terminations", log.terminations, rows)
    ended = terminated.copy()
    if log.truncations is not None:
        ended |= arrays.flags("truncations", log.truncations, rows)
    ended[-1] = True
    finals = np.zeros(rows, bool) if log.finals is None else log.finals
    if reading.reward_shift:
        notes.append("Moved each reward one row up, so an episode's last row is its final state.")
        finals = finals | (ended & ~np.roll(finals, -1))
        reward = np.roll(reward, -1)

    # From here on, arrays have an item for each step that took an action.
    steps = np.flatnonzero(~finals)
    if not len(steps):
        raise InputError("every episode has one row, so no action has a result. Check the file.")
    closed = np.roll(finals, -1)[steps] & (steps < rows - 1)
    terminated = terminated[steps] | (closed & np.roll(terminated, -1)[steps])
    ended, reward = ended[steps] | closed, reward[steps]
    cuts = np.zeros(len(steps), bool)
    if log.cuts is not None:
        cuts = log.cuts[steps + closed] & ~terminated
    ages = episodes.times(ended) + (0 if log.earlier_steps is None else log.earlier_steps[steps])
    guessed = terminated if log.mixed_endings else ended & log.unmarked_endings
    if reading.time_limit:
        ages %= reading.time_limit
        timed_out = ages == reading.time_limit - 1
        ended, cuts = ended | timed_out, cuts & ~timed_out
    terminated, guesses = episodes.judged(
        terminated, ended & ~cuts, ages, reading.endings, log.mixed_endings
    )
    if cuts.any() and reading.endings in ("terminated", "by-length"):
        guesses.append(f"The {cuts.sum():,} cuts at missing rows stay truncations.")
    returns = episodes.returns(reward, ended)
    known = closed | ~ended | (log.next_observations is not None)
    truncated = ended & ~terminated & ~cuts
    warnings = list(log.warnings)
    # The endings whose kind neither the log nor the user has stated.
    guessed = guessed & truncated & (reading.endings == "auto")
    for chosen_steps, is_guess in ((guessed, True), (truncated & ~guessed, False)):
        dropped = reward[chosen_steps & ~known]
        warnings += last_rewards.check_dropped(dropped, reward[~ended], guessed=is_guess)
    if log.unmarked_endings:
        warnings += last_rewards.check_kept(reward[guessed & known], reward[~ended])

    if log.next_observations is None:
        kept = known | terminated
        if not kept.any():
            remedy = "mark them as terminations"
            if log.format != "arrays":
                remedy = "use --endings terminated"
            raise InputError(
                "every episode is one step long and truncated, so no step has a known result. "
                "Give next_observations"
                + ("." if cuts.any() else f" or, if each step stands alone, {remedy}.")
            )
        if lost := np.count_nonzero(~kept):
            guesses.append(
                f"Dropped the last step of {lost:,} truncated episodes, as the log does not say "
                "what it led to."
            )
        ended = ended | np.roll(~kept, -1)
        # A terminated step needs no successor, so its own observation stands in.
        following, next_rows = seen, (steps + known)[kept]
    else:
        kept, next_rows = np.ones(len(steps), bool), steps
        following = arrays.observation_parts("next_observations", log.next_observations, spec, rows)

    def observations(parts: Parts, rows: np.ndarray, *, in_place: bool) -> Any:
        def chosen(array: np.ndarray, part: Part) -> np.ndarray:
            if in_place and array.dtype == part.dtype and array.flags.c_contiguous:
                return storage.keep(array, rows)
            return storage.take(array, rows, part.dtype)

        return spec.join(tuple(map(chosen, parts, spec.parts)))

    # A reader's arrays are ours to change, and a caller's are not.
    ours = log.format != "arrays"
    next_observations = observations(following, next_rows, in_place=ours and following is not seen)
    steps, chances = steps[kept], log.log_probabilities
    if chances is not None:
        chances = arrays.column("log_probabilities", chances, rows)[steps].astype(np.float32)
    return {
        "observations": observations(seen, steps, in_place=ours),
        "actions": action[steps],
        "rewards": reward[kept],
        "terminations": terminated[kept],
        "truncations": (ended & ~terminated)[kept],
        "next_observations": next_observations,
        "episode_returns": returns,
        "observation_spec": spec,
        "action_spec": action_spec,
        "log_probabilities": chances,
        "format": log.format,
        "notes": (*notes, *guesses),
        "warnings": tuple(warnings),
    }
