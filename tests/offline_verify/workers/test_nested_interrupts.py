import subprocess
import sys

SCRIPT = """
from lapproof.offline_verify.workers import interrupt

def work():
    while True:
        interrupt.run_until(lambda: False, lambda: None)

interrupt._POLL_S = 0.0005
print([interrupt.run_until(lambda: True, work) for _ in range(20)].count(None))
"""


def test_work_is_abandoned_even_while_it_starts_a_time_limit_of_its_own():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=60)
    assert done.stdout == "20\n"
