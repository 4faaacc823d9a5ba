"""Sampling the main thread's stack, at a signal from a timer.

The signal is SIGURG, which a process ignores by default and scripts do not use, so their own alarms
are untouched. A thread could not do this job: it would see only the moments at which the
interpreter's lock is released.
"""

from __future__ import annotations

import _thread
import atexit
import collections
import contextlib
import ctypes
import json
import os
import signal
import sys
import time
from types import CodeType, FrameType
from typing import Any

from . import DOCTOR_PID, FOLDER, REMEDIES, counters, facts, lines, patches, turns

# No loop is likely to keep step with this.
_SAMPLE_NANOSECONDS = 6_730_000
_WRITE_SECONDS, _FACTS_SECONDS, _EARLY_SECONDS = 0.2, 0.5, 3.0
# A main thread that has not answered for this long is blocked, and is sampled from outside.
_BLOCKED_SECONDS, _SECONDS_BETWEEN_OUTSIDE_SAMPLES = 0.3, 0.01
_HERE = os.path.dirname(__file__)  # noqa: PTH120


class Sampler:
    """Writes one process's record. A forked child makes another."""

    def __init__(self) -> None:
        path = f"{os.environ[FOLDER]}/{os.getpid()}-{time.monotonic_ns()}.jsonl"
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._main, self._pid = _thread.get_ident(), os.getpid()
        self._pending: collections.deque[list[Any]] = collections.deque()
        # By id, since hashing a code object is slow. Keeping the object keeps its id its own.
        self._codes: dict[int, tuple[int, bool, CodeType]] = {}
        self._stacks: dict[tuple[object, ...], int] = {}
        self._latest, self._answered = time.monotonic(), time.monotonic()
        self._handler_seconds = 0.0
        self._sampling = _thread.allocate_lock()
        # The `threading` module does not list this thread, so no script waits for it.
        _thread.start_new_thread(self._keep_writing, ())

    def on_signal(self, _: int, frame: FrameType | None) -> None:
        self._answered = time.monotonic()
        # A handler often runs as a function is entered, for time that its caller spent.
        if frame is not None and frame.f_back and frame.f_lineno == frame.f_code.co_firstlineno:
            self._sample(frame.f_back, is_calling=True)
        else:
            self._sample(frame)
        self._handler_seconds += time.monotonic() - self._answered

    def add(self, *record: Any) -> None:
        self._pending.append(list(record))

    def write(self) -> None:
        lines = [json.dumps(self._pending.popleft()) + "\n" for _ in range(len(self._pending))]
        # A forked child holds its parent's sampler too, and must not write that.
        if os.getpid() == self._pid:
            os.write(self._file, "".join(lines).encode())

    def finish(self) -> None:
        with contextlib.suppress(Exception):
            self._add_facts(None)
            self.write()

    def _sample(self, frame: FrameType | None, *, is_calling: bool = False) -> None:
        if not self._sampling.acquire(False):
            return
        # An error here would surface in the script, at whatever line it had reached.
        with contextlib.suppress(Exception):
            frames = _outermost_first(frame)
            key = (is_calling, *[(id(x.f_code), x.f_lasti) for x in frames])
            if key not in self._stacks:
                self._add_stack(frames, is_calling=is_calling)
                self._stacks[key] = len(self._stacks)
            now, before = time.monotonic(), self._latest
            self._latest = now
            # A handler runs only once a native call has returned, so each sample stands for all
            # the time since the last.
            self.add("sample", now, now - before, self._stacks[key], *counters.totals())
        self._sampling.release()

    def _add_stack(self, frames: list[FrameType], *, is_calling: bool) -> None:
        own = [x for x in frames if not x.f_code.co_filename.startswith(_HERE)]
        for frame in own:
            if id(frame.f_code) not in self._codes:
                self._add_code(frame)
        stepping = next((x for x in own if self._codes[id(x.f_code)][1]), None)
        if stepping is not None:
            counters.count_steps_of(facts.owner(stepping))
        stack = [[self._codes[id(x.f_code)][0], x.f_lineno or 0] for x in own]
        if is_calling and own and facts.is_own(own[-1].f_code.co_filename):
            stack[-1][1] = lines.before_call(own[-1])
        self.add("stack", stack)

    def _add_code(self, frame: FrameType) -> None:
        code, owner = frame.f_code, facts.owner(frame)
        classes = [] if owner is None else facts.class_names(owner)
        is_env = owner is not None and facts.is_environment(owner)
        self._codes[id(code)] = (len(self._codes), is_env and code.co_name == "step", code)
        module, file = str(frame.f_globals.get("__name__")), code.co_filename
        self.add(
            "code", facts.absolute(file), module, code.co_name, classes, is_env, facts.is_own(file)
        )
        if owner is not None:
            facts.notice(owner)

    def _add_facts(self, frame: FrameType | None) -> None:
        found = facts.gather(_outermost_first(frame))
        if frame is not None:
            # This is then the probe's own thread.
            found["clocks"]["probe"] = self._handler_seconds + time.thread_time()
        self.add("facts", time.monotonic(), found)

    def _keep_writing(self) -> None:
        written, described, started = 0.0, 0.0, time.monotonic()
        while True:
            now = time.monotonic()
            is_blocked = now - self._answered > _BLOCKED_SECONDS
            with contextlib.suppress(Exception):
                if is_blocked:
                    self._sample(self._working_frame())
                # A short run needs several readings too, for its forecast.
                period = _WRITE_SECONDS if now - started < _EARLY_SECONDS else _FACTS_SECONDS
                if now - described >= period:
                    described = now
                    self._add_facts(self._working_frame())
                if now - written >= _WRITE_SECONDS:
                    written = now
                    self.write()
            _end_if_abandoned()
            time.sleep(_SECONDS_BETWEEN_OUTSIDE_SAMPLES if is_blocked else _WRITE_SECONDS)

    def _working_frame(self) -> FrameType:
        """The main thread's, or if that only waits for another, the deepest other one's."""
        frames = sys._current_frames()
        del frames[_thread.get_ident()]
        working = [x for x in frames.values() if x.f_globals.get("__name__") != "threading"]
        if frames[self._main] in working or not working:
            return frames[self._main]
        return max(working, key=lambda frame: len(_outermost_first(frame)))


def start() -> None:
    if FOLDER not in os.environ or not os.path.isdir(os.environ[FOLDER]):  # noqa: PTH112
        return
    samplers = [Sampler()]

    def after_fork() -> None:
        counters.clear()
        with contextlib.suppress(OSError):
            samplers[0] = Sampler()
            _start_timer()

    def on_crash(kind: Any, error: BaseException, trace: Any, usual: Any = sys.excepthook) -> None:
        samplers[0].add("crash", f"{kind.__name__}: {error}")
        usual(kind, error, trace)

    signal.signal(signal.SIGURG, lambda *given: samplers[0].on_signal(*given))
    # Native code is then restarted in the middle of a read, and does not fail with EINTR.
    signal.siginterrupt(signal.SIGURG, False)
    os.register_at_fork(after_in_child=after_fork)
    atexit.register(lambda: samplers[0].finish())
    sys.excepthook = on_crash
    remedies = json.loads(os.environ.get(REMEDIES, "{}"))
    patches.install(remedies.pop("vector_env", None))
    if remedies:
        counters.listeners.append(turns.Turns(remedies, lambda *x: samplers[0].add(*x)).after_event)
    _start_timer()


def _start_timer() -> None:
    """A POSIX timer, which ends with `exec` and is not inherited. Only Linux has those.

    Elsewhere the doctor sends the signals. That is less even, since it needs a core to do so.
    """
    if sys.platform == "linux":
        library = ctypes.CDLL(None)
        library = library if hasattr(library, "timer_create") else ctypes.CDLL("librt.so.1")
        # A `sigevent` has 64 bytes: a pointer's worth of value, the signal, and SIGEV_SIGNAL, or 0.
        event, timer = (ctypes.c_int * 16)(), ctypes.c_void_p()
        event[ctypes.sizeof(ctypes.c_void_p) // ctypes.sizeof(ctypes.c_int)] = signal.SIGURG
        if library.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)) == 0:
            period = (ctypes.c_long * 4)(0, _SAMPLE_NANOSECONDS, 0, _SAMPLE_NANOSECONDS)
            library.timer_settime(timer, 0, period, None)


def _outermost_first(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def _end_if_abandoned(doctor: int = int(os.environ.get(DOCTOR_PID, 0))) -> None:
    """If the doctor was killed, nothing else would stop the script."""
    try:
        os.kill(doctor, 0)
    except ProcessLookupError:
        os.kill(os.getpid(), signal.SIGKILL)
    except OSError:
        pass
