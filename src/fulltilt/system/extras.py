"""Install commands for optional dependencies."""

import contextlib
import importlib.metadata
import re
import shlex


def install_command(extra: str) -> str:
    """The pip command for an extra. It names the packages, so it suits any installation."""
    needed = []
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        for line in importlib.metadata.requires("fulltilt") or ():
            if found := re.fullmatch(rf"(.*); extra == .{extra}.", line):
                needed.append(found[1])
    return shlex.join(["pip", "install", *(needed or [f".[{extra}]"])])
