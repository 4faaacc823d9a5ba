"""Spelling out a function's `**options`, from the one declaration of the options."""

import inspect
import textwrap
from collections.abc import Callable
from typing import TypeVar

from fulltilt.core import settings
from fulltilt.runs.options import SECTIONS

Function = TypeVar("Function", bound=Callable[..., object])

_WIDTH = 96


def listing_options(function: Function) -> Function:
    """Lists every option of a run in `function`'s signature and docstring, for `help`."""
    signature = inspect.signature(function)
    parameters = [x for x in signature.parameters.values() if x.kind is not x.VAR_KEYWORD]
    paragraphs = [inspect.getdoc(function) or ""]
    for title, section in SECTIONS.items():
        fields = settings.fields(section)
        parameters += map(_parameter, fields)
        paragraphs.append("\n".join([f"Options for {title}:", *map(_entry, fields)]))
    vars(function)["__signature__"] = signature.replace(parameters=parameters)
    function.__doc__ = "\n\n".join(paragraphs)
    return function


def _parameter(field: settings.Field) -> inspect.Parameter:
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=field.default,
        annotation=field.kind | None if field.optional else field.kind,
    )


def _entry(field: settings.Field) -> str:
    default = "" if field.default is None else f" Default: {field.default!r}."
    text = f"{', '.join(field.names)}: {field.setting.help}{default}"
    return textwrap.fill(text, _WIDTH, initial_indent=" " * 4, subsequent_indent=" " * 8)
