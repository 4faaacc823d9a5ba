"""What crosses between the coordinator and the processes that it starts, and how.

ZeroMQ carries it: a send never blocks, and heartbeats go on while Python is busy. Messages are
pickled, so nothing is read from a peer that has not given the run's own random password.
"""

import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cloudpickle
import zmq

USER = "fulltilt"
# Sending this finds out whether a process is still connected. It is never answered.
PING = [b""]
_HEARTBEAT_MILLISECONDS = 500
# Arithmetic on the enumeration itself would cost a server microseconds at each step.
_READABLE = int(zmq.POLLIN)


class Invitation(NamedTuple):
    """All that a new process needs to reach the coordinator."""

    address: str
    password: str
    identity: str
    # It ends when the coordinator has been silent for this many seconds.
    timeout: float
    # Variables to set before anything imports JAX.
    environment: dict[str, str]


class Hello(NamedTuple):
    """A process's first message. The answer is its `Role`."""


class Stop(NamedTuple):
    """Asks a process to close its environments and end."""


class Say(NamedTuple):
    """A note or a warning, for the run to show."""

    text: str
    is_warning: bool


class Failure(NamedTuple):
    """A process's last message."""

    # As the rest of a sentence, and the traceback.
    what: str
    details: str
    # An error for the run to raise, since starting the process again would not help.
    fatal: Exception | None


class StoppedError(Exception):
    """The coordinator has sent `Stop`."""


class Link:
    """A process's connection to the coordinator. Only one thread may use it."""

    def __init__(self, socket: zmq.Socket) -> None:
        self._socket = socket
        self.sent_bytes = 0

    def send(self, message: object) -> None:
        frames = encode(message)
        self.sent_bytes += sum(map(len, frames))
        self._socket.send_multipart(frames, copy=False)

    def warn(self, text: str) -> None:
        self.send(Say(text, is_warning=True))

    def note(self, text: str) -> None:
        self.send(Say(text, is_warning=False))

    def receive(self, *, wait: bool = True) -> Any:
        """The next message. Without `wait`, None if there is none yet."""
        while wait or has_message(self._socket):
            if (frames := self._socket.recv_multipart()) != PING:
                if isinstance(message := decode(frames), Stop):
                    raise StoppedError
                return message
        return None


# All that a process does, from its first message until it is stopped.
Role = Callable[[Link], None]


def encode(message: object) -> list[Any]:
    """Arrays become frames of their own, uncopied, so they must not be written to afterwards."""
    arrays: list[pickle.PickleBuffer] = []
    head = cloudpickle.dumps(message, protocol=5, buffer_callback=arrays.append)
    return [head, *(array.raw() for array in arrays)]


def decode(frames: Sequence[bytes]) -> Any:
    return pickle.loads(frames[0], buffers=frames[1:])


def has_message(socket: zmq.Socket) -> bool:
    events: Any = socket.getsockopt(zmq.EVENTS)
    return bool(events & _READABLE)


def open_socket(context: zmq.Context, kind: int, timeout: float) -> zmq.Socket:
    """A socket that drops any peer which is silent for `timeout` seconds."""
    socket = context.socket(kind)
    # The rate limiter bounds what is in flight. A limit here would block or drop messages.
    socket.sndhwm = socket.rcvhwm = 0
    socket.linger = 0
    socket.heartbeat_ivl = _HEARTBEAT_MILLISECONDS
    socket.heartbeat_timeout = round(1000 * timeout)
    return socket
