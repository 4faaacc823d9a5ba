"""A Ray cluster of simulated hosts: network namespaces of this machine, with no route out.

Each host is joined to the head by a link that delays every packet. That is done here, in Python,
since not every kernel has netem.
"""

import collections
import contextlib
import fcntl
import itertools
import os
import selectors
import shlex
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

# Its own network, and its own processes, which all end when its first one does.
ISOLATED = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
# These addresses are set aside for documentation.
HEAD = "192.0.2.1"
ADDRESS = f"{HEAD}:6379"
_INSIDE = "FULLTILT_SIMULATED_HOSTS"
_TUNSETIFF, _TUN_WITHOUT_HEADER, _MTU = 0x400454CA, 0x1001, 9000


def enter_namespace() -> None:
    """Runs this script again as the head, unless it already is."""
    if not os.environ.get(_INSIDE):
        command = [*ISOLATED, "--map-root-user", sys.executable, *sys.argv]
        sys.exit(subprocess.call(command, env=os.environ | {_INSIDE: "1"}))


def _shell(command: str) -> None:
    subprocess.run(command, shell=True, check=True, stdout=subprocess.DEVNULL)


def _ray_start(address: str, cpus: int, *flags: str) -> str:
    small = [f"--num-cpus={cpus}", "--object-store-memory=100000000", "--disable-usage-stats"]
    words = ["-m", "ray.scripts.scripts", "start", *flags, f"--node-ip-address={address}", *small]
    return shlex.join([sys.executable, *words])


def _tunnel(name: str) -> int:
    descriptor = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(descriptor, _TUNSETIFF, struct.pack("16sH", name.encode(), _TUN_WITHOUT_HEADER))
    return descriptor


def _relay(near: int, far: int, delay: float) -> None:
    """Passes each packet on to the other end, `delay` seconds after it came."""
    selector, held = selectors.DefaultSelector(), collections.deque()
    selector.register(near, selectors.EVENT_READ, far)
    selector.register(far, selectors.EVENT_READ, near)
    while True:
        for key, _ in selector.select(held[0][0] - time.monotonic() if held else None):
            held.append((time.monotonic() + delay, key.data, os.read(key.fd, 2 * _MTU)))
        while held and held[0][0] <= time.monotonic():
            os.write(*held.popleft()[1:])


class Host:
    """It has joined the cluster once this returns."""

    def __init__(self, number: int, delay: float, variables: dict[str, str]) -> None:
        self.address, self._link, far_name = f"192.0.2.{number}", f"near{number}", f"far{number}"
        ends = (_tunnel(self._link), _tunnel(far_name))
        steps = [
            "echo; read go; ip link set lo up",
            f"ip addr add {self.address}/24 dev {far_name}; ip link set {far_name} mtu {_MTU} up",
            "echo; read go",
            f"{_ray_start(self.address, 1, '--address', ADDRESS)} >/dev/null; echo; read go",
        ]
        self._init = subprocess.Popen(
            [*ISOLATED, "sh", "-ec", "; ".join(steps)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=os.environ | variables,
        )
        self._init.stdout.readline()
        _shell(f"ip link set {far_name} netns {self._init.pid}")
        _shell(f"ip link set {self._link} mtu {_MTU} up")
        _shell(f"ip route add {self.address} dev {self._link} src {HEAD}")
        self._next_step()
        relay = [sys.executable, __file__, *map(str, (*ends, delay))]
        self._relay = subprocess.Popen(relay, pass_fds=ends)
        for end in ends:
            os.close(end)
        self._next_step()

    def sent_bytes(self) -> int:
        """All that it has sent, with IP's headers and Ray's own traffic."""
        lines = (line.split() for line in Path("/proc/net/dev").read_text().splitlines())
        return next(int(words[1]) for words in lines if words[0] == f"{self._link}:")

    def kill(self) -> None:
        """As by a power cut: the link goes first, so no peer is told."""
        for process in (self._relay, self._init):
            process.kill()
            process.wait()

    def _next_step(self) -> None:
        self._init.stdin.write(b"\n")
        if not self._init.stdout.readline():
            raise RuntimeError(f"{self.address} did not start.")


class Cluster:
    """A head that gives Ray no CPUs, and hosts of one CPU each. `delay` is for each direction."""

    def __init__(self, hosts: int, delay: float = 0.0) -> None:
        _shell("mount -t tmpfs none /dev/shm; mkdir /dev/shm/ray")
        # Ray keeps its token in the home folder. The compile cache stays where it was.
        os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
        os.environ["RAY_TMPDIR"] = os.environ["HOME"] = "/dev/shm/ray"
        _shell(f"ip link set lo up; ip addr add {HEAD}/32 dev lo")
        Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
        _shell(
            shlex.join(
                [sys.executable, "-m", "ray.scripts.scripts", "get-auth-token", "--generate"]
            )
        )
        _shell(_ray_start(HEAD, 0, "--head", "--port=6379", "--include-dashboard=false"))
        self._delay, self._numbers = delay, itertools.count(2)
        self.hosts: list[Host] = []
        for _ in range(hosts):
            self.add()

    def add(self, **variables: str) -> Host:
        self.hosts.append(Host(next(self._numbers), self._delay, variables))
        return self.hosts[-1]

    def add_with(self, package: str, version: str) -> Host:
        """A host on which a package seems to have another version."""
        folder = Path(tempfile.mkdtemp(dir="/dev/shm"), f"{package}-{version}.dist-info")
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
        return self.add(PYTHONPATH=str(folder.parent))

    def kill(self, host: Host) -> None:
        self.hosts.remove(host)
        host.kill()


def _main(arguments: Sequence[str]) -> None:
    # The link goes with its host.
    with contextlib.suppress(OSError):
        _relay(int(arguments[0]), int(arguments[1]), float(arguments[2]))


if __name__ == "__main__":
    _main(sys.argv[1:])
