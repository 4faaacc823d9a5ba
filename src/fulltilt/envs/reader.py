"""Reading all that comes with a host environment's observations.

That is the `info` keys that an algorithm declares, the action mask, and the user's own metrics.
Every kind of batch gives its resets and steps to one `InfoReader`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from fulltilt.core.errors import InputError
from fulltilt.core.spaces import Parts
from fulltilt.core.step_spec import ACTION_MASK, StepSpec
from fulltilt.envs import info, masks
from fulltilt.envs.logged import LastValues
from fulltilt.system import messages

# Gives the current mask of one copy, or those of a whole batch.
MaskMethod = Callable[[], object] | None


@dataclass(frozen=True)
class Reading:
    """What a run wants of an environment, beyond the arrays of its `StepSpec`.

    Attributes:
        logged_keys: The keys of `info` that the user asked to log.
        if_no_masks: What happens if the spec has a mask and the environment has none. Unless it
            is an error, every action is allowed.
        warn_of_unused_masks: For a spec with no mask: whether to say if the environment has some.
    """

    logged_keys: tuple[str, ...] = ()
    if_no_masks: Literal["raise", "warn", "allow"] = "raise"
    warn_of_unused_masks: bool = False


class InfoReader:
    """Fills in the arrays that follow the observation in `Parts`, and follows the logged keys.

    Each method is called once the observation is in `parts`. Those for a batch take its `info` as a
    dict with a row for each copy under each key, or as a list with a dict for each copy.

    Args:
        env: The environment's name, for messages.
        spec: What the copies must report.
        count: The number of copies.
        action_masks: For a batch with such a method. It gives a list or an array with a row for
            each copy, or such arrays nested as the action is.
    """

    def __init__(
        self, env: str, spec: StepSpec, count: int, action_masks: MaskMethod = None
    ) -> None:
        self._env, self._spec, self._count, self._action_masks = env, spec, count, action_masks
        # The algorithm's own keys.
        self.declared = tuple(part for part in spec.info if part is not spec.mask)
        self._declared_spec = replace(spec, info=self.declared)
        declares_masks = any(part.key == ACTION_MASK for part in self.declared)
        self._looks_for_masks = bool(spec.actions.discrete_size) and not declares_masks
        self._everyone, self._nobody = np.ones(count, bool), np.zeros(count, bool)
        # Where the masks are. It is known after the first reset.
        self.mask_source: str | None = None
        self._was_reset = self._awaits_late_mask = False
        self.configure(Reading(), messages.warn)

    def configure(self, reading: Reading, warn: Callable[[str], None]) -> None:
        """Comes before the first reset."""
        self._reading, self.warn = reading, warn
        self.values = LastValues(self._env, reading.logged_keys, self._count, warn)

    def expect_masks(self, source: str) -> None:
        """For a batch that has found the masks itself, and passes them on in `info`."""
        self.mask_source = source

    def after_reset_of(self, row: int, env_info: object, parts: Parts, method: MaskMethod) -> None:
        """Reads the reset of one copy, which has its own `info` and any `action_masks` method."""
        if not self._was_reset:
            self._find_masks(env_info, has_method=method is not None)
        self.values.clear(row)
        self._read_one(row, env_info, parts, method, reset=True, ended=False)

    def after_step_of(
        self, row: int, env_info: object, parts: Parts, method: MaskMethod, *, ended: bool
    ) -> None:
        """Reads the step of one copy."""
        self._read_one(row, env_info, parts, method, reset=False, ended=ended)
        if ended:
            self.values.finish(row)

    def after_reset(self, env_info: object, parts: Parts, rows: np.ndarray) -> None:
        """Reads a batch in which the copies marked in `rows` were reset."""
        if not self._was_reset:
            first_info = info.info_of_copy(env_info, int(rows.argmax()))
            self._find_masks(first_info, has_method=self._action_masks is not None)
        if self.declared:
            self._copy_declared(env_info, parts, self._everyone)
        if self._spec.mask:
            self._copy_masks(env_info, parts, rows, self._nobody)
        self.values.clear(rows)
        self._read_values(env_info, rows)

    def after_step(
        self, env_info: object, parts: Parts, ended: np.ndarray, autoreset: np.ndarray | None = None
    ) -> None:
        """Reads the step of a batch.

        Args:
            env_info: What the step returned.
            parts: The arrays of the batch's observation and `info`.
            ended: Marks the copies whose episode ended.
            autoreset: Marks those whose observation and `info` come from a reset. Where that is in
                the step that ended an episode, `after_final_step` comes next.
        """
        if self.declared:
            self._copy_declared(env_info, parts, self._nobody if autoreset is None else autoreset)
        if self._spec.mask:
            last = ended if autoreset is None else ended & ~autoreset
            self._copy_masks(env_info, parts, self._everyone, last)
        if self._awaits_late_mask:
            self._notice_late_mask(
                env_info[0] if isinstance(env_info, list) and env_info else env_info
            )
        if autoreset is not None and self.values.any_given:
            self.values.finish(ended & autoreset)
            self.values.clear(autoreset)
        self._read_values(env_info, self._everyone)
        if self.values.any_given:
            self.values.finish(ended if autoreset is None else ended & ~autoreset)

    def after_final_step(self, row: int, final_info: object, parts: Parts) -> None:
        """Reads the last `info` of an episode that ended in the same step as the next one began."""
        if self.declared:
            self._copy_declared_of(row, final_info, parts, reset=False)
        if self._spec.mask:
            # A method would give the next episode's mask.
            self._copy_mask(row, final_info, parts, None, ended=True)
        if isinstance(final_info, Mapping):
            self.values.read(row, final_info, final=True)

    def _find_masks(self, first_info: object, *, has_method: bool) -> None:
        self._was_reset, reading = True, self._reading
        if not self._looks_for_masks:
            return
        found = masks.source_of(self._spec, first_info, has_method=has_method)
        self.mask_source = self.mask_source or found
        if self.mask_source is None:
            self._awaits_late_mask = bool(self._spec.mask) or reading.warn_of_unused_masks
            if self._spec.mask and reading.if_no_masks == "raise":
                raise masks.required(self._env)
            if self._spec.mask and reading.if_no_masks == "warn":
                self.warn(masks.all_allowed(self._env))
        elif not self._spec.mask and reading.warn_of_unused_masks:
            self.warn(masks.unused(self._env, self.mask_source))

    def _notice_late_mask(self, env_info: object) -> None:
        if isinstance(env_info, dict) and ACTION_MASK in env_info:
            self._awaits_late_mask = False
            self.warn(masks.late(self._env))

    def _read_one(
        self,
        row: int,
        env_info: object,
        parts: Parts,
        method: MaskMethod,
        *,
        reset: bool,
        ended: bool,
    ) -> None:
        if self.declared:
            self._copy_declared_of(row, env_info, parts, reset=reset)
        if self._spec.mask:
            self._copy_mask(row, env_info, parts, method, ended=ended)
        if self._awaits_late_mask:
            self._notice_late_mask(env_info)
        # Asking for a dict first is much quicker than asking for any Mapping.
        if isinstance(env_info, dict | Mapping):
            self.values.read(row, env_info)

    def _read_values(self, env_info: object, rows: np.ndarray) -> None:
        if isinstance(env_info, dict | Mapping):
            self.values.read_columns(env_info, rows)
        elif isinstance(env_info, list | tuple | np.ndarray):
            for row, own in enumerate(env_info):
                if isinstance(own, dict | Mapping) and own and rows[row]:
                    self.values.read(row, own)

    def _copy_declared(self, env_info: object, parts: Parts, reset: np.ndarray) -> None:
        spec = self._declared_spec
        info.copy_batch(self._env, spec, env_info, parts[: len(spec.parts)], reset=reset)

    def _copy_declared_of(self, row: int, env_info: object, parts: Parts, *, reset: bool) -> None:
        spec = self._declared_spec
        info.copy_one(self._env, spec, env_info, parts[: len(spec.parts)], row, reset=reset)

    def _copy_mask(
        self, row: int, env_info: object, parts: Parts, method: MaskMethod, *, ended: bool
    ) -> None:
        """The mask is the last of `parts`."""
        source, spec = self.mask_source, self._spec
        if source is None:
            parts[-1][row] = 1
            return
        try:
            if source == masks.METHOD and method:
                given = method()
            elif source == masks.OBSERVATION:
                given = masks.from_observation(spec.observations, parts, row)
            else:
                given = env_info.get(ACTION_MASK) if isinstance(env_info, Mapping) else None
            parts[-1][row] = masks.checked(self._env, source, spec.actions, given)
        except Exception:
            # Nothing is chosen from an episode's last observation, so it need not have a mask. A
            # method may even fail there, since sb3-contrib never calls it then.
            if not ended:
                raise
            parts[-1][row] = 1

    def _copy_masks(
        self, env_info: object, parts: Parts, rows: np.ndarray, ended: np.ndarray
    ) -> None:
        source, spec = self.mask_source, self._spec
        if source is None:
            parts[-1][:] = 1
            return
        given: Any = None
        if source == masks.METHOD and self._action_masks:
            given = self._action_masks()
        elif source == masks.OBSERVATION:
            given = masks.from_observation(spec.observations, parts, slice(None))
        elif isinstance(env_info, Mapping) and np.all(env_info.get(f"_{ACTION_MASK}", True)):
            given = env_info.get(ACTION_MASK)
        if masks.are_stored_as_given(spec.actions, given, self._count):
            parts[-1][:] = given
            return
        if source == masks.INFO and (given is None or isinstance(given, Mapping)):
            # Gymnasium marks the copies that gave a key, at every depth.
            copies = (info.info_of_copy(env_info, row) for row in range(self._count))
            given = [own.get(ACTION_MASK) for own in copies]
        for row in np.flatnonzero(rows).tolist():
            try:
                parts[-1][row] = masks.checked(
                    self._env, source, spec.actions, masks.row_of(given, row)
                )
            except InputError:
                if not ended[row]:
                    raise
                parts[-1][row] = 1
