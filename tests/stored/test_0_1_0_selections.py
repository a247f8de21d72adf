"""Selections of the first release, partly labelled. Never write these folders again."""

import shutil

import pytest
from released import STORED_0_1

from lapproof.offline_verify.review.export.labels import Labels
from lapproof.vehicle.recordings import open_recording


@pytest.mark.parametrize(("kind", "last_y"), [("waypoint", 0.25), ("steering", 0.5)])
def test_a_selection_keeps_its_labels_takes_more_and_is_a_recording(tmp_path, kind, last_y):
    folder = shutil.copytree(STORED_0_1 / "selections" / kind, tmp_path / kind)
    labels = Labels(folder)
    assert labels.selection.label_kind == kind
    assert [each.frame for each in labels.selection.frames] == [4, 5, 6]
    assert labels.selection.frames[0].v == pytest.approx(0.523987, abs=1e-6)
    assert labels.read() == {0: (0.25, 0.5), 2: (0.75, last_y)}
    labels.write(1, (0.5, 0.5))
    recording = open_recording(folder)
    assert (recording.label_kind, [frame.label for frame in recording]) == (kind, [0.25, 0.5, 0.75])
