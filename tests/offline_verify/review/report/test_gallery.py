import json

from lapproof.cli.main import main


def test_a_seed_with_two_silent_failures_counts_once_in_the_rate(tmp_path):
    answers, shares = [{"value": 0.5, "alarms": []}], {"coverage_before": 0, "coverage_after": 0}
    names = ["lighting", "rectangle"]
    failures = [
        {"file": None, "constraint": n, "moved": 30, "silent": True, "answers": answers} for n in names
    ]
    seed = {
        "file": None,
        "place": 1,
        "label": None,
        "label_source": None,
        "answers": answers,
        "harmless": None,
    }
    stored = {"format": "lapproof-exploration", "version": 1, "kind": "waypoint", "limit": 20, **shares}
    stored |= {"label_kind": "waypoint", "source": "laps", "settings": {}}
    stored["models"] = [{"path": "m1", "digest": "0", "neurons": 2, **shares}]
    stored["seeds"] = [
        seed | {"number": number, "constraints": tried, "steps": 1, "failures": found}
        for number, (tried, found) in enumerate([(names, failures), (names, []), ([], [])])
    ]
    (tmp_path / "found").mkdir()
    (tmp_path / "found" / "explore.json").write_text(json.dumps(stored))
    assert main(["report", str(tmp_path / "found"), "--out", str(tmp_path / "r.html")]) == 0
    assert "Silent: 2, on 50.0% of the seeds" in (tmp_path / "r.html").read_text()
