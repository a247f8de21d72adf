"""The keys of the terminal that lapproof runs in, usually at the far end of an SSH session."""

from __future__ import annotations

import errno
import math
import os
import re
import termios
from contextlib import suppress

from lapproof.vehicle.controls.operator_input import LOST_S, OperatorInput

HELP = "a arm, g (held) go, m mark, o override, arrows drive, q quit, any other key stop"
ASK_STATUS, STATUS_REPLY = b"\x1b[5n", b"\x1b[0n"  # ECMA-48's device status report
ASK_EVERY_S = 0.1
STEADY_S = 0.2  # beats must span this long: a burst that a stalled network lets through at once is no hold
ARROWS = {b"D": (-0.2, 0.0), b"C": (0.2, 0.0), b"A": (0.0, 0.1), b"B": (0.0, -0.1)}  # steering, stick
_TOKEN = re.compile(rb"\x1b\[0n|\x1b[\[O][A-D]|\x1b[\[O][0-9;]*.|.", re.DOTALL)
_IFLAG, _LFLAG, _CC = 0, 3, 6


class Keyboard:
    """The terminal's keys. The dead-man is a held key's repeat or, with `heartbeat`, the terminal's reply."""

    def __init__(self, descriptor: int, heartbeat: bool) -> None:
        self._descriptor = descriptor
        # A description of its own, so that asking a stalled terminal cannot block.
        flags = os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY
        self._asking = os.open(os.ttyname(descriptor), flags) if heartbeat else None
        self._ask_s = 0.0
        self._saved = termios.tcgetattr(descriptor)
        self.heard_s = self._first_beat_s = self._last_beat_s = -math.inf
        self._override = False
        self._steering = self._stick = 0.0

    def poll(self, now_s: float, armed: bool) -> OperatorInput:
        tokens = [token if len(token) > 1 else token.lower() for token in _TOKEN.findall(self._read(now_s))]
        if set(tokens) - {STATUS_REPLY}:  # a reply shows that the link works, but not that a person is there
            self.heard_s = now_s
        arrows = [token for token in tokens if len(token) == 3 and token[2:] in ARROWS]
        for arrow in arrows:
            turn, push = ARROWS[arrow[2:]]
            self._steering = round(max(-1.0, min(1.0, self._steering + turn)), 1)
            self._stick = round(max(-1.0, min(1.0, self._stick + push)), 1)
        self._override ^= tokens.count(b"o") % 2 == 1
        if not armed:  # the car must not set off with the throttle it was stopped at
            self._override, self._steering, self._stick = False, 0.0, 0.0
        is_beat = STATUS_REPLY in tokens if self._asking is not None else bool(b"g" in tokens or arrows)
        if is_beat:
            self._beat(now_s)
        present = now_s - self._last_beat_s < LOST_S and self._last_beat_s - self._first_beat_s >= STEADY_S
        return OperatorInput(
            # A key typed during an outage arrives when it ends, and the heartbeat then returns by itself.
            arm=b"a" in tokens and (present or self._asking is None),
            stop=bool(set(tokens) - {b"a", b"g", b"m", b"o", STATUS_REPLY, *arrows}),
            mark=b"m" in tokens,
            quit=b"q" in tokens,
            present=present,
            override=self._override,
            steering=self._steering,
            stick=self._stick,
        )

    def close(self) -> None:
        with suppress(OSError, termios.error):
            if self._is_ours():
                termios.tcflush(self._descriptor, termios.TCIFLUSH)
                termios.tcsetattr(self._descriptor, termios.TCSANOW, self._saved)
        if self._asking is not None:
            os.close(self._asking)

    def _beat(self, now_s: float) -> None:
        if now_s - self._last_beat_s >= LOST_S:
            self._first_beat_s = now_s
        self._last_beat_s = now_s
        self._ask_s = now_s + ASK_EVERY_S

    def _read(self, now_s: float) -> bytes:
        with suppress(OSError, termios.error):  # a closed terminal has no keys
            if self._is_ours():
                self._take_single_keys()
                if self._asking is not None and now_s >= self._ask_s:
                    self._ask_s = now_s + 2 * LOST_S  # one question at a time, so a laggy link counts as lost
                    with suppress(BlockingIOError):
                        os.write(self._asking, ASK_STATUS)
                return os.read(self._descriptor, 4096)
        return b""

    def _is_ours(self) -> bool:
        """Whether we are in the foreground. A background job that touches its terminal is suspended."""
        try:
            return os.tcgetpgrp(self._descriptor) == os.getpgrp()
        except OSError as error:
            return error.errno == errno.ENOTTY  # not our controlling terminal, so it has no job control

    def _take_single_keys(self) -> None:
        """Turn off line editing and echo. Done at every poll, since a shell turns them on at Ctrl-Z."""
        mode = termios.tcgetattr(self._descriptor)
        if mode[_LFLAG] & termios.ICANON or mode[_CC][termios.VMIN] != 0:
            mode[_IFLAG] &= ~termios.IXON
            mode[_LFLAG] &= ~(termios.ICANON | termios.ECHO)
            mode[_CC][termios.VMIN] = mode[_CC][termios.VTIME] = 0
            termios.tcsetattr(self._descriptor, termios.TCSANOW, mode)
            termios.tcflush(self._descriptor, termios.TCIFLUSH)  # what was typed before was not meant for us
