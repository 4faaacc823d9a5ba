import signal
import subprocess
import sys
import time

import pytest

# Like compiled code, the hash lets other threads run and does not return to Python for hours.
BUSY = """
import hashlib, signal, sys
from fulltilt.system import watchdog
watchdog._GRACE_SECONDS = 0.1
signal.signal(signal.SIGINT, signal.default_int_handler)
{}
with watchdog.watching():
    print(flush=True)
    hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)
"""


@pytest.mark.parametrize("at_a_prompt", [False, True])
@pytest.mark.fault("signals")
def test_a_second_signal_ends_native_code_except_at_a_prompt(at_a_prompt):
    command = [sys.executable, "-c", BUSY.format("sys.ps1 = ''" * at_a_prompt)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        try:
            process.stdout.readline()
            time.sleep(0.3)
            process.send_signal(signal.SIGINT)
            assert "Ctrl-C again" in process.stderr.readline()
            process.send_signal(signal.SIGINT)
            said = process.stderr.readline()
            if at_a_prompt:
                assert "cannot be interrupted" in said
                assert process.poll() is None
            else:
                assert "Stopped at once" in said
                assert process.wait(30) == 130
        finally:
            process.kill()
