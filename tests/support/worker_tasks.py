"""Tasks for the tests of the executor, in a module that workers can import."""

import os
import signal
import time
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

from lapproof.errors import InputError
from lapproof.offline_verify.solver.implications import Implications
from lapproof.offline_verify.solver.parallel import grow
from lapproof.offline_verify.spec.cancellation import checkpoint, run_until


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


def spin(marker, look=checkpoint):
    """Never ends by itself. Leaves its process id as it starts, and another file when it is stopped."""
    Path(f"{marker}.part").write_text(str(os.getpid()))
    Path(f"{marker}.part").rename(marker)
    try:
        while True:
            look()
            time.sleep(0.01)
    finally:
        Path(f"{marker}.stopped").touch()


def hang(marker):
    """Like `spin`, with no checkpoint."""
    spin(marker, lambda: None)


def die_answering(number, marker):
    """The first worker to answer is killed halfway through the message."""
    if number == 3 and not Path(marker).exists():
        Path(marker).touch()
        Connection._send = lambda pipe, content: (
            os.write(pipe.fileno(), content[: len(content) // 2]),
            die(),
        )
    return number


def die_once(number, marker):
    if number == 3 and not Path(marker).exists():
        Path(marker).touch()
        die()
    return number


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def grow_or_die(marker, context, implications, nodes, terms):
    """The first worker to have grown a subtree some way down is killed with it in hand."""
    grown = grow(context, implications, nodes, terms)
    if nodes.depth.max() > 3:
        try:
            Path(marker).touch(exist_ok=False)
        except FileExistsError:
            return grown
        die()
    return grown


def grow_and_round_differently(context, implications, nodes, terms):
    """As on another processor: whatever the worker learns is a little different, and from task to task."""
    if implications is not None:
        factor = np.float32(1 + (terms.batch % 3) / 8)
        implications._propose = lambda side: factor * Implications._propose(implications, side)
    return grow(context, implications, nodes, terms)


def spin_for_a_moment(marker):
    until = time.monotonic() + 0.1
    return run_until(lambda: time.monotonic() > until, lambda: spin(marker))


class Counted:
    """Counts how often the client pickles it."""

    sent = 0

    def __reduce__(self):
        Counted.sent += 1
        return made_once, ()


def unpack(parcel, name):
    with parcel.opened() as folder:
        return read(folder / name)
