"""How to install an optional part."""

import contextlib
import importlib.metadata
import re
import shlex


def install_command(extra: str) -> str:
    """It names the extra's own packages, so it is right however fulltilt was installed."""
    needed = []
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        for line in importlib.metadata.requires("fulltilt") or ():
            if found := re.fullmatch(rf"(.*); extra == .{extra}.", line):
                needed.append(found[1])
    return shlex.join(["pip", "install", *(needed or [f".[{extra}]"])])
