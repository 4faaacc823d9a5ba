"""Refusing to use JAX in a process that was forked after JAX had started, where it would hang."""

import os

from fulltilt.core.errors import InputError

_started_in: int | None = None


def require_unforked() -> None:
    """Call this before any use of JAX. A fork has none of the threads that JAX waits for."""
    global _started_in
    if _started_in is None:
        _started_in = os.getpid()
    elif _started_in != os.getpid():
        raise InputError(
            "This process was forked after JAX had started, so JAX would hang in it. Start "
            "processes with spawn: multiprocessing.get_context('spawn'), or context='spawn' for "
            "an AsyncVectorEnv. A policy or a run can be passed to them as an argument."
        )
