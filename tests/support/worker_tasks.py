"""Tasks for the tests of the executor, in a module that workers can import."""

import os
import signal
import time
from pathlib import Path

from monitor.errors import InputError


def scaled(number, factor):
    return number * factor


def refuse(name):
    raise InputError(f"{name}: is no good.")


def read(path):
    return Path(path).read_text()


def made_once():
    return os.getpid(), os.urandom(8)


def pause_with(seconds, value):
    time.sleep(seconds)
    return value


def spin(marker):
    """Never ends by itself. Leaves its process id as it starts, and another file when it is stopped."""
    Path(f"{marker}.part").write_text(str(os.getpid()))
    Path(f"{marker}.part").rename(marker)
    try:
        while True:
            time.sleep(0.01)
    finally:
        Path(f"{marker}.stopped").touch()


def die_once(number, marker):
    if number == 3 and not Path(marker).exists():
        Path(marker).touch()
        die()
    return number


def die():
    os.kill(os.getpid(), signal.SIGKILL)
