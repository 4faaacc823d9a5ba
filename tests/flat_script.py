"""A training script with no library at all. usage: flat_script.py SLOW_PHASE [TRICK]"""

import atexit
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

SLOW, TRICK = [*sys.argv[1:], ""][:2]


def work(phase):
    end = time.thread_time() + (0.004 if phase == SLOW else 0.0002)
    while time.thread_time() < end:
        pass


class Corridor:
    def reset(self):
        return 0

    def step(self, action):
        work("environment")
        if SLOW == "waiting":
            time.sleep(0.004)
        return 0, 1.0, False, False, {}


class Remote(Corridor):
    def __init__(self):
        self.pipe, theirs = multiprocessing.Pipe()
        multiprocessing.get_context("fork").Process(target=serve, args=(theirs,)).start()

    def step(self, action):
        self.pipe.send(action)
        return self.pipe.recv()


def serve(pipe):
    own = Corridor()
    while True:
        pipe.send(own.step(pipe.recv()))


class ReplayBuffer:
    def __init__(self):
        self.capacity, self.pos, self.items = 10**9, 0, []

    def add(self):
        work("replay")
        self.pos += 1
        self.items.append(b"x" * (50_000 if TRICK == "grows" else 0))


class Loss:
    def backward(self):
        pass


def save(*_):
    Path("model.txt").write_text("half-trained")


def write_log():
    work("logging")


atexit.register(save)
signal.signal(signal.SIGTERM, save)
if TRICK == "timer":
    signal.signal(signal.SIGALRM, lambda *_: Path("alarm.txt").touch())
    signal.alarm(1)
if TRICK == "reads":
    input("Continue? ")
if TRICK == "workers":
    daemon = subprocess.Popen(["sleep", "100"], start_new_session=True)
    Path("pids.txt").write_text(f"{os.getpid()} {daemon.pid}")
print("This is the script's own output.")
env, eval_env = Remote() if TRICK == "workers" else Corridor(), Corridor()
buffer, loss, eval_every = ReplayBuffer(), Loss(), 1
steps = 30 if TRICK in ("ends", "crashes") else 10_000_000
try:
    for step in range(steps):
        work("inference")
        observation = env.step(0)
        buffer.add()
        if step % 2:
            work("learner")
            work("learner")
            loss.backward()
        write_log()
        if step % eval_every == 0:
            work("evaluation")
    if TRICK == "crashes":
        raise ValueError("the loss is NaN")
finally:
    save()
