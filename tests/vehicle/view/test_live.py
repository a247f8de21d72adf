import json
import os
import signal
import time
from contextlib import closing

import numpy as np
from browser import OURS, ask
from emulators import wait_until

from lapproof.vehicle.controls.operator_input import OperatorInput
from lapproof.vehicle.recordings import Frame
from lapproof.vehicle.view import live
from lapproof.vehicle.view.live import LiveView


def test_the_page_can_only_add_a_stop_or_a_mark():
    with closing(LiveView("0", None)) as view:
        for path in ("/arm", "/go", "/drive"):
            assert ask(view.url, "POST", path, OURS)[0] == 404
        assert view.add_buttons(OperatorInput()) == OperatorInput()
        for path in ("/stop?arm=1", "/mark"):
            assert ask(view.url, "POST", path, OURS)[0] == 200
        assert view.add_buttons(OperatorInput()) == OperatorInput(stop=True, mark=True)
        assert view.add_buttons(OperatorInput(stop=True)) == OperatorInput(stop=True)
        assert view.add_buttons(OperatorInput()) == OperatorInput()


def test_the_server_is_scheduled_with_the_loop_and_below_it_but_gets_no_ctrl_c():
    with closing(LiveView("0", None)) as view:
        assert ask(view.url, "GET", "/state")[0] == 200
        pid = view._process.pid
        assert (os.getsid(pid), os.getpgid(pid)) == (os.getsid(0), pid)
        assert os.getpriority(os.PRIO_PROCESS, pid) == min(os.nice(0) + 5, 19)


def test_ticks_go_on_while_the_server_is_frozen_and_after_it_has_died(monkeypatch):
    monkeypatch.setattr(live, "REFRESH_S", 0.001)
    noise = np.random.default_rng(0).integers(0, 256, (224, 224, 3), np.uint8)
    with closing(LiveView("0", None)) as view:
        view.show(Frame(7, noise, 0.0), None, {"throttle": 0.0})
        wait_until(lambda: json.loads(ask(view.url, "GET", "/state")[1]).get("frame") == 7)
        for number in (signal.SIGSTOP, signal.SIGKILL):
            view._process.send_signal(number)
            for tick in range(100):  # many times what the pipe holds
                view.show(Frame(tick, noise, 0.0), None, {"throttle": 0.0})
                assert view.add_buttons(OperatorInput(present=True)) == OperatorInput(present=True)
                time.sleep(0.002)
