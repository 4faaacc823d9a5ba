"""Real Ray clusters, in namespaces that have no route out and that end with the test."""

import json
import subprocess
import sys

import pytest
import two_hosts


def in_namespace(case):

    isolated = [*two_hosts.HOST, "--map-root-user"]
    try:
        probe = [*isolated, "ip", "link", "add", "near", "type", "veth", "peer", "name", "far"]
        subprocess.run(probe, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("network namespaces cannot be made here")
    command = [*isolated, sys.executable, two_hosts.__file__, case]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1]), done.stderr


@pytest.mark.dear
def test_a_run_on_two_hosts_loses_one_and_finishes_and_then_a_group_runs_there():
    found, said = in_namespace("two-hosts")
    assert found["status"] == "finished"
    assert found["before"] == {"head": 1, "other": 1}
    assert found["after"] == {"head": 2, "other": 1}
    assert "was lost. Restart 1 of 3" in said
    assert found["group"] == {"seed-5": "finished"}


def test_a_local_cluster_listens_on_loopback_alone_and_is_stopped():
    found, _ = in_namespace("local")
    assert found["status"] == "finished"
    assert found["listening"]
    assert {address.removeprefix("::ffff:") for address in found["listening"]} <= {
        "127.0.0.1",
        "::1",
    }
    assert found["left"] == []
