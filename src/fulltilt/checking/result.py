"""What `check` found."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Check:
    """The result of `check`. What could not be found out is None.

    Attributes:
        source: The environment's or the dataset's name.
        problems: What would stop or spoil training, each with its remedy.
        notes: What is worth knowing, and may well be meant.
        algorithms: The command-line names of the algorithms that accept the source.
        observation: The observation, as the algorithms get it.
        action: The actions.
        action_mask: Where the action mask is, if there is one.
        time_limit: The most steps in an episode, if the environment declares that.
        episodes: The number of whole episodes that were played, or that the dataset holds.
        steps: The number of steps likewise, with those of any unfinished episode.
        mean_return: Over those episodes. For an environment, it is the return of random play.
    """

    source: str
    problems: list[str]
    notes: list[str] = field(default_factory=list)
    algorithms: list[str] = field(default_factory=list)
    observation: str | None = None
    action: str | None = None
    action_mask: str | None = None
    time_limit: int | None = None
    episodes: int = 0
    steps: int = 0
    mean_return: float | None = None
