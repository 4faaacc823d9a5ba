"""Ending the process on a second Ctrl-C that Python cannot answer.

Python runs a signal's handler only between the main thread's bytecodes, and a compilation or a
compiled block can keep that thread for minutes. But it writes the signal's number to a wakeup
socket at once, so another thread can act on it. Exiting there is safe for the reason that `kill -9`
is: files are replaced atomically, and workers end when their parent does.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator

STOPPED = "Stopped at once. Any earlier checkpoint is unharmed."
# How long the main thread has to stop by itself, which lets the caller's cleanup run.
_GRACE_SECONDS = 2.0
# `timeout` and the like signal a process and then its group. That is one request, and not two.
_ECHO_SECONDS = 0.02
_SHOW_CURSOR = "\x1b[?25h"

_watching = False


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Within this, a second SIGINT or SIGTERM ends the process, unless the block is left first."""
    global _watching
    if _watching or threading.current_thread() is not threading.main_thread():
        yield
        return
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    earlier = signal.set_wakeup_fd(sender.fileno(), warn_on_full_buffer=False)
    thread = threading.Thread(target=_watch, args=(receiver, earlier), daemon=True)
    try:
        _watching = True
        thread.start()
        yield
    finally:
        _watching = False
        signal.set_wakeup_fd(earlier)
        with receiver, sender:
            # Unlike closing, this reaches the thread even if a forked child holds the socket too.
            sender.shutdown(socket.SHUT_WR)
            thread.join()


def _watch(receiver: socket.socket, earlier: int) -> None:
    """Counts signals. `earlier` is the wakeup descriptor replaced, such as asyncio's, or -1."""
    requests, latest, due = 0, -_ECHO_SECONDS, None
    while True:
        receiver.settimeout(None if due is None else max(0.001, due - time.monotonic()))
        try:
            number = receiver.recv(1)
        except TimeoutError:
            _answer(requests)
            due = None
            continue
        if not number:
            return
        if earlier != -1:
            with contextlib.suppress(OSError):
                os.write(earlier, number)
        now = time.monotonic()
        if number[0] in (signal.SIGINT, signal.SIGTERM) and now - latest >= _ECHO_SECONDS:
            requests, latest = requests + 1, now
            due = due if requests > 2 and due else now + _GRACE_SECONDS


def _answer(requests: int) -> None:
    if requests == 1:
        _say("Finishing the work in hand. Ctrl-C again stops at once, and saves nothing more.")
    elif hasattr(sys, "ps1") or sys.flags.inspect or "ipykernel" in sys.modules:
        # Ending a notebook or a prompt would lose all else that the user has in it.
        _say("Compiled code cannot be interrupted. The run stops as soon as this call returns.")
    else:
        _say(STOPPED + _SHOW_CURSOR if os.isatty(2) else STOPPED)
        os._exit(130)


def _say(text: str) -> None:
    """Writes to stderr past Python's buffers, whose locks the main thread may hold."""
    with contextlib.suppress(OSError):
        os.write(2, f"{text}\n".encode())


def _forget_in_child() -> None:
    """A forked child, such as an environment's, must not report its signals as this process's."""
    global _watching
    if _watching:
        _watching = False
        signal.set_wakeup_fd(-1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
