"""Puts a benchmark's table in its place in the docs, so that each figure stands once."""

import os
import platform
import re
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    facts = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)$", text, re.MULTILINE))
    name = platform.processor()
    if "model name" in facts:
        name = f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"
    bf16 = " with AVX-512 bf16" if "avx512_bf16" in text else ""
    return f"{os.cpu_count()} cores of an {name}{bf16}, JAX {version('jax')}"


def publish(page: str, name: str, text: str) -> None:
    """Replace what stands between `<!-- name -->` and `<!-- end -->`."""
    path = DOCS / page
    before, found, rest = path.read_text().partition(f"<!-- {name} -->\n")
    if not found:
        raise SystemExit(f"{path} has no marker for {name}.")
    path.write_text(f"{before}{found}{text}\n{rest[rest.index('<!-- end -->') :]}")
    print(text)
