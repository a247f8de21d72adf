import numpy as np

from lapproof.offline_verify.models.dataset import split_by_time


def test_the_end_is_held_out_behind_a_gap_of_one_second():
    training, held_out = split_by_time(np.arange(1000) / 16, 0.2)
    assert np.flatnonzero(held_out).tolist() == list(range(800, 1000))
    assert np.flatnonzero(training).tolist() == list(range(785))


def test_the_gap_cannot_swallow_a_recording_with_a_stuck_clock():
    training, held_out = split_by_time(np.zeros(100), 0.2)
    assert (training.sum(), held_out.sum()) == (75, 20)
