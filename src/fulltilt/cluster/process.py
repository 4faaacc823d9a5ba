"""The main function of every server, shard and learner, whether Ray or the coordinator starts it.

A process never connects twice. It ends as soon as its connection does, so none outlives a
coordinator that is killed, and one that was given up for lost cannot come back.
"""

import json
import os
import signal
import sys
import threading
import time
import traceback

import zmq

from fulltilt.cluster import messages
from fulltilt.cluster.messages import Failure, Hello, Invitation, Link, StoppedError
from fulltilt.core.errors import InputError, WorkerError
from fulltilt.system import streams


def main(invitation: Invitation, grace_seconds: float = 0) -> None:
    """Asks the coordinator for a role, and plays it.

    The process is ended `grace_seconds` after its connection, unless something else ends it first.
    """
    os.environ.update(invitation.environment)
    socket = messages.open_socket(zmq.Context(), zmq.DEALER, invitation.timeout)
    socket.identity, socket.reconnect_ivl = invitation.identity.encode(), -1
    socket.plain_username = messages.USER.encode()
    socket.plain_password = invitation.password.encode()
    ended = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED)
    watcher = threading.Thread(target=_exit_on, args=(ended, grace_seconds), daemon=True)
    watcher.start()
    socket.connect(invitation.address)
    link = Link(socket)
    try:
        link.send(Hello())
        link.receive()(link)
    except StoppedError:
        pass
    except Exception as error:
        fatal = error if isinstance(error, InputError | WorkerError) else None
        link.send(Failure(f"raised {type(error).__name__}", traceback.format_exc(), fatal))
        # Ending at once could lose that message.
        watcher.join(invitation.timeout)
    sys.stdout.flush()
    socket.close()


def _exit_on(event: zmq.Socket, grace_seconds: float) -> None:
    event.recv_multipart()
    time.sleep(grace_seconds)
    os._exit(1)


if __name__ == "__main__":
    # A scheduler may signal every process of a job, and the coordinator needs these to save.
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_: None)
    with streams.forgiving():
        # Unlike an argument, this hides the password from the machine's other users.
        main(Invitation(*json.loads(sys.stdin.readline())))
    # JAX's own exit would wait for learners that may be gone.
    os._exit(0)
