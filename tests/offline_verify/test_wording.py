from pathlib import Path

import pytest

from lapproof.offline_verify.wording import labelling_command, next_model_name


@pytest.mark.parametrize(("name", "expected"), [("m1", "m3"), ("best", "best-2"), ("car-009", "car-010")])
def test_the_next_model_s_name_is_free(tmp_path, name, expected):
    (tmp_path / "m2").mkdir()
    assert next_model_name(tmp_path / name) == tmp_path / expected


def test_a_command_quotes_its_paths_and_takes_a_free_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("to-label").mkdir()
    assert labelling_command([Path("-x"), Path("day 2")]) == (
        "lapproof export ./-x 'day 2' --select 50 --out to-label-2 && lapproof label to-label-2"
    )
