"""A `preexec_fn` for a program under test. `nohup` and background jobs pass on ignored signals."""

import signal


def default_signals():
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP):
        signal.signal(number, signal.SIG_DFL)
