"""Flags made from settings, and mistakes in them reported in one line."""

import argparse
import re
import typing
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NoReturn

from fulltilt.cli import COMMANDS
from fulltilt.core import settings
from fulltilt.core.errors import InputError
from fulltilt.core.vocabulary import hint
from fulltilt.data.reading import Reading


def number(text: str) -> int | float:
    """Reads 100000, 100_000 and 1e5 alike. Its range is for the setting to judge."""
    try:
        return int(text)
    except ValueError:
        return float(text)


def taken(given: dict[str, Any], owner: type) -> dict[str, Any]:
    """Removes the settings of a dataclass from what was parsed, and returns them."""
    return {f.name: given.pop(f.name) for f in settings.fields(owner) if f.name in given}


def _name_of(flag: str) -> str:
    return flag.partition("=")[0].lstrip("-").replace("-", "_")


class Parser(argparse.ArgumentParser):
    """A flag that is not given is left out of the result, so that Python's default holds."""

    def __init__(self, command: str, **details: Any) -> None:
        details.setdefault("description", COMMANDS[command])
        super().__init__(
            f"fulltilt {command}", allow_abbrev=False, argument_default=argparse.SUPPRESS, **details
        )
        # By itself, argparse takes -1e3 and -inf for flags.
        self._negative_number_matcher = re.compile(r"-(\.?\d|inf|nan)", re.IGNORECASE)

    def error(self, message: str) -> NoReturn:
        raise InputError(
            f"{message.rstrip('.')}{'' if message[-1] == '?' else '.'} See `{self.prog} --help`."
        )

    def parse(self, arguments: Sequence[str]) -> dict[str, Any]:
        known, unknown = self.parse_known_args(arguments)
        if unknown:
            word = next((x for x in unknown if x.startswith("--")), unknown[0])
            names = [_name_of(flag) for flag in self._option_string_actions]
            self.error(f"Unknown argument {word}.{hint(_name_of(word), names, flags=True)}")
        return vars(known)

    def add_algo(self) -> None:
        self.add_argument(
            "--algo", metavar="MODULE:CLASS", help="The algorithm, if it is your own."
        )

    def add_run(self) -> None:
        self.add_flags(best="Use the best policy, not the latest.")
        self.add_algo()

    def add_reading(self) -> None:
        self.add_settings("reading a dataset", settings.fields(Reading))

    def add_flags(self, **helps: str) -> None:
        for name, text in helps.items():
            self.add_argument(f"--{name}", action="store_true", help=text)

    def add_settings(self, title: str, fields: Iterable[settings.Field]) -> None:
        group = self.add_argument_group(title)
        for field in fields:
            origin, choices = typing.get_origin(field.kind), typing.get_args(field.kind)
            item = choices[0] if origin is tuple else field.kind
            shown = field.default
            details = (
                {"metavar": "NAME"} if item is str else dict[str, Any](type=number, metavar="N")
            )
            if field.kind is bool:
                details = {"action": argparse.BooleanOptionalAction}
                shown = {True: "on", False: "off"}.get(field.default)
            elif origin is Literal:
                details = {"choices": choices}
            elif origin is tuple:
                details["nargs"] = "+"
                shown = " ".join(map(str, field.default or ())) or None
            text = field.setting.help + ("" if shown is None else f" Default: {shown}.")
            flag = "--" + field.name.replace("_", "-")
            if flag in self._option_string_actions:
                raise InputError(
                    f"A setting may not be called {field.name}, as {flag} is taken. Rename it."
                )
            group.add_argument(flag, help=text.replace("%", "%%"), **details)
