import math

import pytest

from lapproof.vehicle.safety.gate import Command, Gate


@pytest.fixture
def gate():
    gate = Gate(0.15, ended=0)
    gate.accept(Command(1, 10.0, 0.0, 0.2), 10.0)
    assert gate.command
    return gate


def test_a_command_lasts_for_one_timeout_from_when_it_was_issued(gate):
    gate.accept(Command(1, 10.01, 0.0, 0.2), 10.14)
    gate.expire(10.159)
    assert gate.command
    gate.expire(10.161)
    assert gate.command is None


@pytest.mark.parametrize(
    ("command", "now_s"),
    [
        pytest.param(Command(1, 10.2, 0.0, 0.2), 10.2, id="fresh, but after a silence"),
        pytest.param(Command(1, 9.0, 0.0, 0.2), 10.1, id="long in the queue"),
        pytest.param(Command(1, 99.0, 0.0, 0.2), 10.1, id="from the future"),
        pytest.param(Command(1, math.nan, 0.0, 0.2), 10.1, id="of no time"),
        pytest.param(Command(1, 10.1, math.nan, 0.2), 10.1, id="NaN steering"),
        pytest.param(Command(1, 10.1, 0.0, math.nan), 10.1, id="NaN throttle"),
        pytest.param(Command(1, 10.1, 0.0, 1.01), 10.1, id="past full throttle"),
        pytest.param(Command(0, 10.1, 0.0, 0.2), 10.1, id="a stop"),
    ],
)
def test_a_bad_command_latches_until_the_next_arming(gate, command, now_s):
    gate.accept(command, now_s)
    assert gate.command is None
    gate.accept(Command(1, now_s, 0.0, 0.2), now_s)
    assert gate.command is None
    gate.accept(Command(2, now_s, 0.0, 0.2), now_s)
    assert gate.command.arming == 2


def test_a_new_watchdog_ignores_the_arming_that_the_old_one_had():
    gate = Gate(0.15, ended=3)
    gate.accept(Command(3, 1.0, 0.0, 0.2), 1.0)
    assert gate.command is None
