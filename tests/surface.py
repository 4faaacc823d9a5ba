"""Every public name, keyword and flag. Run as a script, this prints them."""

import contextlib
import dataclasses
import inspect
import io
import re

import fulltilt as ft
from fulltilt import algos, cli, extend, types
from fulltilt.core import settings
from fulltilt.data.io.options import ReadOptions
from fulltilt.ope.results import OPEOptions
from fulltilt.runs.collection import CollectOptions
from fulltilt.viz.video import WatchOptions

# The user makes these.
MADE = {"Group", "MLP", "FromReplay", "FromRollout", "Plan", "Setting", "Count", "Stage", "Adam"}
MADE |= {"TransitionSampler", "SequenceSampler", "EpisodeSampler", "WholeBufferSampler", "Frozen"}
MADE |= {"NetworkBuilder", "CustomEncoder", "RecurrentEncoder", "StochasticPolicy"}
# Of `extend`'s classes, what only the engine may rely on.
INTERNAL = {"to_stage", "always_runs", "samplers", "replay_samplers", "on_policy", "uses_replay"}
INTERNAL |= {"shapes", "expiry", "holds", "oldest", "cut", "with_info", "empty_parts", "separate"}
INTERNAL |= {"example", "from_json", "structure"}
# What a function's `**` stands for.
KEYWORDS = {
    "collect": CollectOptions,
    "watch": WatchOptions,
    "estimate": OPEOptions,
    "load": ReadOptions,
}


def declared_names(owner):
    """Those of a dataclass's fields, and their aliases."""
    aliases = [alias for field in settings.fields(owner) for alias in field.setting.aliases]
    return [*(field.name for field in dataclasses.fields(owner)), *aliases]


def parameters(function):
    """One that may be given by position has its place too."""
    found = []
    for place, (name, x) in enumerate(inspect.signature(function).parameters.items()):
        if x.kind is x.VAR_KEYWORD and function.__name__ in KEYWORDS:
            found += declared_names(KEYWORDS[function.__name__])
        elif x.kind is not x.VAR_KEYWORD and name not in {"self", *INTERNAL}:
            found.append(name if x.kind is x.KEYWORD_ONLY else f"{name}@{place}")
    return found


def members(label, kind):
    if dataclasses.is_dataclass(kind):
        fields = [field.name for field in dataclasses.fields(kind)]
    else:
        fields = list(vars(kind).get("__annotations__", ()))
    own = {x: getattr(kind, x) for x in vars(kind) if x[0] != "_" and x not in {*fields, *INTERNAL}}
    if kind in (ft.Run, ft.Group):
        fields = sorted(set(re.findall(r"self\.([a-z]\w*)", inspect.getsource(kind.__init__))))
    if kind.__name__ in MADE:
        yield f"{label}()", parameters(kind)
    yield label, [x for x in (*fields, *own) if x not in INTERNAL]
    # A cached property counts as a routine, and cannot be called.
    methods = {x: y for x, y in own.items() if inspect.isroutine(y) and callable(y)}
    yield from ((f"{label}.{x}", parameters(y)) for x, y in methods.items())


def flags(*words):
    with contextlib.redirect_stdout(text := io.StringIO()), contextlib.suppress(SystemExit):
        cli.main([*words, "--help"])
    lines = re.findall(r"^  (--\S.*?)(?:  |$)", text.getvalue(), re.MULTILINE)
    return re.findall(r"--[\w-]+", " ".join(lines))


def python():
    for prefix, module in (("ft", ft), ("extend", extend)):
        for name in sorted(set(module.__all__) - set(algos.CLASSES.values())):
            found, label = getattr(module, name), f"{prefix}.{name}"
            if inspect.isclass(found):
                yield from members(label, found)
            else:
                yield label, parameters(found) if inspect.isfunction(found) else []
    for name in types.__all__:
        yield from members(name, getattr(types, name))


def algorithms():
    for name, kind in algos.CLASSES.items():
        assert getattr(ft, kind) is algos.named(name)
        yield f"ft.{kind}", declared_names(getattr(ft, kind))
        yield f"{name} --preset", list(getattr(ft, kind).presets)


def commands():
    """Less the flags that are an algorithm's settings."""
    own = {name.replace("_", "-") for name in declared_names(ft.BC)}
    for command in cli.COMMANDS:
        asks = command in ("train", "doctor")
        found = flags(command, *["bc"] * asks)
        yield (
            f"fulltilt {command}",
            [x for x in found if not (asks and x.removeprefix("--").removeprefix("no-") in own)],
        )


def everything():
    return dict([*python(), *algorithms(), *commands()])


if __name__ == "__main__":
    for label, items in everything().items():
        print(f"{label}:", *items)
