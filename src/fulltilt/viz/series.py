"""Runs as a plot sees them: grouped if only their seeds differ, and labelled by what differs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fulltilt.runs.folder import RunFolder, Summary
from fulltilt.runs.metrics import Rows

Facts = dict[str, str]


@dataclass(frozen=True)
class Record:
    """What a plot needs of one run."""

    # Its folder, or else its place among the runs given. `origin` is the argument that held it.
    name: str
    origin: str
    # The contents of config.json.
    config: dict[str, Any]
    rows: Rows
    summary: Callable[[], Summary]
    folder: RunFolder | None = None
    # What a sweep varied, which may be an option as well as a setting.
    swept: Mapping[str, object] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # A damaged config.json fails here, where the caller can name the file.
        _ = self.source, self.settings, self.source_settings, self.options

    @property
    def algorithm(self) -> str:
        return str(self.config["algorithm"])

    @property
    def source(self) -> str:
        return str(self.config["source"]["name"])

    @property
    def settings(self) -> Facts:
        return _as_text(self.config.get("settings", {}))

    @property
    def source_settings(self) -> Facts:
        """What made one problem out of its source."""
        config, source = self.config, self.config["source"]
        facts = {
            "wrappers": source.get("wrappers") or None,
            "masked": config.get("masked", False),
            "start_from": config.get("start"),
        }
        return _as_text({**(source.get("env_kwargs") or {}), **facts})

    @property
    def options(self) -> Facts:
        return _as_text(self.config.get("options", {}))

    def has(self, column: str) -> bool:
        return any(column in row for row in self.rows)


class Series(NamedTuple):
    """The seeds of one combination of settings."""

    label: str
    runs: list[Record]

    def has(self, column: str) -> bool:
        return any(run.has(column) for run in self.runs)


def grouped(runs: Sequence[Record]) -> list[Series]:
    """The runs as series, in the order in which those first appear."""
    swept = {name for run in runs for name in run.swept}
    differences = [
        # A folder from before a setting existed lacks it, which is no difference.
        _differing(runs, lambda x: x.settings, within=lambda x: x.algorithm, lacking_differs=False),
        _differing(runs, lambda x: x.source_settings, within=lambda x: x.source),
        _differing(runs, lambda x: {k: v for k, v in x.options.items() if k in swept}),
        _differing(
            runs,
            lambda x: {"steps": str(x.config.get("planned_steps"))},
            within=lambda x: f"{x.algorithm} on {x.source}",
        ),
    ]
    several_algorithms = len({run.algorithm for run in runs}) > 1
    several_sources = len({run.source for run in runs}) > 1
    labels = []
    for run, *facts in zip(runs, *differences, strict=True):
        words = [run.algorithm] * several_algorithms + [run.source] * several_sources
        labels.append(_joined(*words, *facts))
    return [x for series in _by_label(runs, labels) for x in _without_repeated_seeds(series)]


def title(runs: Sequence[Record]) -> str:
    """What all the runs have in common, such as "ppo on CartPole-v1"."""
    shared = ({run.algorithm for run in runs}, {run.source for run in runs})
    return " on ".join(min(names) for names in shared if len(names) == 1)


def _without_repeated_seeds(series: Series, attempt: int = 0) -> list[Series]:
    """Runs with the same seed are no sample of seeds, so they are told apart by something else.

    Options come only now, since most are chosen by timings and may differ between true seeds.
    """
    runs = series.runs
    if len({repr(run.config.get("seed", run.name)) for run in runs}) == len(runs) or attempt == 3:
        return [series]
    facts: Callable[[Record], Facts] = (
        lambda run: run.options,
        lambda run: {"": run.origin},
        lambda run: {"": run.name},
    )[attempt]
    labels = [_joined(series.label, x) for x in _differing(runs, facts, lacking_differs=False)]
    parts = _by_label(runs, labels)
    return [x for part in parts for x in _without_repeated_seeds(part, attempt + 1)]


def _by_label(runs: Sequence[Record], labels: Sequence[str]) -> list[Series]:
    found: dict[str, list[Record]] = {}
    for run, label in zip(runs, labels, strict=True):
        found.setdefault(label, []).append(run)
    return [Series(*item) for item in found.items()]


def _differing(
    runs: Sequence[Record],
    facts_of: Callable[[Record], Facts],
    *,
    within: Callable[[Record], str] = lambda run: "",
    lacking_differs: bool = True,
) -> list[Facts]:
    """For each run, its facts in which the runs with the same `within` are not all alike."""
    facts, peers = [facts_of(run) for run in runs], dict[str, list[Facts]]()
    for run, own in zip(runs, facts, strict=True):
        peers.setdefault(within(run), []).append(own)

    def differs(name: str, among: list[Facts]) -> bool:
        return len({x.get(name) for x in among if lacking_differs or name in x}) > 1

    names = {
        key: {name for name in set().union(*among) if differs(name, among)}
        for key, among in peers.items()
    }
    return [
        {name: value for name, value in own.items() if name in names[within(run)]}
        for run, own in zip(runs, facts, strict=True)
    ]


def _joined(*parts: str | Facts) -> str:
    words = []
    for part in parts:
        items = part.items() if isinstance(part, dict) else [("", part)]
        words += [f"{name}={value}" if name else value for name, value in items]
    return ", ".join(filter(None, words))


def _as_text(values: Mapping[str, object]) -> Facts:
    def text(value: object) -> str:
        if isinstance(value, list | tuple):
            return ("x" if all(isinstance(x, int) for x in value) else "+").join(map(text, value))
        # 1 and 1.0 are the same setting.
        return f"{value:.10g}" if isinstance(value, float) else str(value)

    return {name: text(value) for name, value in values.items()}
