import itertools

import cv2
import numpy as np
import pytest
import user_networks as nets
from explored import files, run, save_laps, stored, within_limits
from onnx_graphs import Builder, run_onnx

from lapproof.errors import InputError
from lapproof.offline_verify.continuous.demo import SHIPPED_MODEL
from lapproof.offline_verify.models.importing.import_model import import_model
from lapproof.offline_verify.models.importing.options import ImportOptions
from lapproof.offline_verify.testing.explore import operators, seeds, writer
from lapproof.offline_verify.testing.explore.coverage import measure_coverage
from lapproof.offline_verify.testing.explore.models import load_models
from lapproof.offline_verify.testing.explore.options import ExploreOptions
from lapproof.offline_verify.testing.explore.run import explore_models
from lapproof.vehicle.pilot import Pilot
from lapproof.vehicle.recordings import open_recording


@pytest.fixture(scope="module")
def laps(tmp_path_factory):
    return save_laps(tmp_path_factory.mktemp("explore") / "laps")


@pytest.fixture(scope="module")
def bars(tmp_path_factory):
    return nets.save_bars(tmp_path_factory.mktemp("explore") / "bars", 24, labelled=False)


def saved(path, network):
    path.write_bytes(network.SerializeToString())
    return path


def imported(folder, network, data, preset="rgb", **asked):
    options = ImportOptions(preset=preset, label_kind="waypoint", **asked)
    return import_model(saved(folder.with_suffix(".onnx"), network), data, folder, options=options).model


def audit(models, source, out, figures, limit=20):
    """Work out the figures again, from the recording, the saved pictures and the car's own pilot."""
    pilots, frames = (
        [Pilot.load(each) for each in models],
        {f.number: f.image for f in open_recording(source)},
    )

    def look(image):
        steps = [pilot.step(image, 0, colours="bgr") for pilot in pilots]
        return np.clip([step.v for step in steps], 0, 1), np.array([step.flagged for step in steps])

    found = silent = 0
    for seed in stored(out)["seeds"]:
        image = frames[seed["number"]]
        assert np.array_equal(cv2.imread(str(out / seed["file"])), image)
        before = look(image)[0]
        assert bool(seed["constraints"]) == (np.ptp((224 * before).astype(int)) <= limit)
        for made in filter(None, (*seed["failures"], seed["harmless"])):
            picture = cv2.imread(str(out / made["file"]), cv2.IMREAD_UNCHANGED)
            assert within_limits(made["constraint"], image, picture)
            after, flagged = look(picture)
            assert [each["value"] for each in made["answers"]] == pytest.approx(after, abs=1e-5)
            moved = np.abs((224 * after).astype(int) - (224 * before).astype(int)) > limit
            if made is seed["harmless"]:
                assert 224 * np.abs(after - before).max() <= 5.001
            else:
                assert moved.any()
                assert len(models) == 1 or 224 * np.ptp(after) > limit
                found, silent = found + 1, silent + (moved & ~flagged).any()
    assert (figures["found"], figures["silent"]) == (found, silent)
    assert len(list(out.glob("failures/*"))) == found
    for key, folders in (("coverage_before", [out / "seeds"]), ("coverage_after", list(out.glob("*/")))):
        each = [measure_coverage(model, folders) for model in models]
        assert figures[key] == sum(c.covered for c in each) / sum(c.neurons for c in each)


def test_an_outsider_gets_the_same_figures_from_the_saved_files(laps, tmp_path):
    figures = run([SHIPPED_MODEL], laps, tmp_path / "out", count=30)
    assert 0 < figures["silent"] < figures["found"]
    assert figures["harmless"] > 0
    assert figures["coverage_before"] < figures["coverage_after"]
    audit([SHIPPED_MODEL], laps, tmp_path / "out", figures)
    labels = {frame.number: frame.label for frame in open_recording(laps)}
    assert all(
        (s["label"], s["label_source"]) == (labels[s["number"]], "seed")
        for s in stored(tmp_path / "out")["seeds"]
    )


@pytest.mark.parametrize("fresh", [False, True])
def test_copied_rectangles_give_real_failures_within_the_limit(fresh, laps, tmp_path):
    settings = {"constraints": ("rectangle",), "monitor_weight": 0, "fresh": fresh}
    figures = run([SHIPPED_MODEL], laps, tmp_path / "out", count=12, **settings)
    assert (figures["found"] > 0, figures["copied"] > 0) == (True, not fresh)
    audit([SHIPPED_MODEL], laps, tmp_path / "out", figures)


def test_each_term_of_the_objective_gets_more_of_what_it_is_for(laps, tmp_path):
    def figures(name, **weights):
        settings = {"constraints": ("rectangle",), "coverage_weight": 0, "monitor_weight": 0, "fresh": True}
        return run([SHIPPED_MODEL], laps, tmp_path / name, count=24, **settings | weights)

    plain = figures("plain")
    assert figures("quiet", monitor_weight=4)["silent"] > plain["silent"]
    assert figures("covering", coverage_weight=1)["coverage_after"] > plain["coverage_after"]
    figures("worst", worst=True)
    first, worst = (
        sum(s["failures"][0]["moved"] for s in stored(tmp_path / n)["seeds"] if s["failures"])
        for n in ("plain", "worst")
    )
    assert worst > 1.2 * first


def test_a_seed_gets_the_same_result_in_a_shorter_run_and_another_with_another_random_seed(laps, tmp_path):
    for name, count, seed in (("short", 3, 0), ("long", 8, 0), ("other", 8, 1)):
        assert run([SHIPPED_MODEL], laps, tmp_path / name, count, seed=seed, steps=4)["seeds"] == count
    short, long, other = (files(tmp_path / name) for name in ("short", "long", "other"))
    del short["explore.json"]
    assert short.items() < long.items()
    assert long.keys() != other.keys()


def test_models_of_other_sizes_and_scalings_are_set_against_each_other(laps, tmp_path):
    other = imported(tmp_path / "other", nets.plain(outputs=1), laps, "jetracer", output_range=(-3, 3))
    unlabelled = tmp_path / "unlabelled"
    unlabelled.mkdir()
    for file in laps.glob("*.png"):
        (unlabelled / file.name).write_bytes(file.read_bytes())
    figures = run([SHIPPED_MODEL, other], unlabelled, tmp_path / "out", count=20)
    assert min(figures["found"], figures["disagreed"]) > 0
    audit([SHIPPED_MODEL, other], unlabelled, tmp_path / "out", figures)
    for seed in (each for each in stored(tmp_path / "out")["seeds"] if each["failures"]):
        mean = np.mean([answer["value"] for answer in seed["answers"]])
        assert (seed["label"], seed["label_source"]) == (pytest.approx(mean), "vote")


@pytest.mark.parametrize(
    "network",
    [
        nets.keras("Softmax", 15),
        nets.viewed(),
        nets.pooled((1, 3, 24, 32)),
        nets.grey(),
        nets.ancient(),
        nets.batch_of_four(),
    ],
    ids=["bins", "viewed", "pooled", "grey", "ancient", "batch of four"],
)
def test_imported_networks_of_each_exporter_are_explored(network, bars, tmp_path):
    model = imported(tmp_path / "model", network, bars)
    figures = run([model], bars, tmp_path / "out", count=8, failure_px=1)
    assert figures["searched"] == 8
    audit([model], bars, tmp_path / "out", figures, limit=1)


def test_a_real_jetbot_network_fails_on_real_stills(real_data, tmp_path):
    stills, file = real_data / "drives" / "jetbot-old", real_data / "models" / "SimpleCNN.onnx"
    import_model(file, stills, tmp_path / "m", options=ImportOptions(output_index=1), as_given=True)
    figures = run([tmp_path / "m"], stills, tmp_path / "out")
    assert figures["found"] > 0
    audit([tmp_path / "m"], stills, tmp_path / "out", figures)


def classifier(seed, outputs=2, last="Softmax"):
    """On 20 features. Those of different seeds are alike, as two trainings on one task are."""
    same, own, b = np.random.default_rng(0), np.random.default_rng(seed), Builder(["batch", 20])
    hidden = b("Relu", b("MatMul", "x", same.normal(size=(20, 12)) + 0.4 * own.normal(size=(20, 12))))
    return b.proto(b(last, b("MatMul", hidden, 5 * same.normal(size=(12, outputs)))))


@pytest.fixture
def rows(tmp_path):
    table = (np.random.default_rng(0).random((30, 20)) < 0.25).astype(np.float32)
    table[:, 19] = np.float32(np.pi) * table[:, 19]
    np.savetxt(tmp_path / "rows.csv", table, delimiter=",")
    return table


@pytest.mark.parametrize(
    ("count", "outputs", "last", "settings"),
    [(1, 3, "Softmax", {}), (3, 2, "Softmax", {}), (2, 1, "Sigmoid", {"task": "classifier"})],
)
def test_adding_features_changes_a_classifiers_answer(count, outputs, last, settings, rows, tmp_path):
    paths = [saved(tmp_path / f"{n}.onnx", classifier(n + 1, outputs, last)) for n in range(count)]
    figures = run(paths, tmp_path / "rows.csv", tmp_path / "out", 30, added=4, **settings)
    assert figures["found"] >= 0.2 * figures["searched"] > 3
    failures = np.loadtxt(tmp_path / "out" / "failures.csv", np.float32, delimiter=",")
    originals = rows[[seed["number"] for seed in stored(tmp_path / "out")["seeds"] if seed["failures"]]]
    changed = failures != originals
    assert (set(originals[changed]), set(failures[changed])) == ({0}, {1})
    assert changed.sum(axis=1).max() <= 4
    assert not changed[:, 19].any()

    def classes(points):
        scores = np.array([run_onnx(path.read_bytes(), points) for path in paths])
        return scores.argmax(axis=2) if outputs > 1 else (scores[..., 0] > 0.5).astype(int)

    assert not np.ptp(classes(originals), axis=0).any()
    assert (classes(failures) != classes(originals)).any(axis=0).all()
    assert count == 1 or np.ptp(classes(failures), axis=0).all()


def test_a_plain_regression_moves_by_more_than_the_tolerance(rows, tmp_path):
    path = saved(tmp_path / "net.onnx", classifier(1, 2, "Identity"))
    run(
        [path],
        tmp_path / "rows.csv",
        tmp_path / "out",
        30,
        output_index=1,
        tolerance=10,
        addable=(0, 1, 2, 3),
    )
    found = [seed for seed in stored(tmp_path / "out")["seeds"] if seed["failures"]]
    assert {column for seed in found for column in seed["failures"][0]["added"]} <= {0, 1, 2, 3}
    failures = np.loadtxt(tmp_path / "out" / "failures.csv", delimiter=",")
    before, after = (
        run_onnx(path.read_bytes(), x)[:, 1] for x in (rows[[s["number"] for s in found]], failures)
    )
    assert np.abs(after - before).min() > 10


def test_a_plain_classifier_of_pictures_changes_its_class(bars, tmp_path):
    path = saved(tmp_path / "net.onnx", nets.plain("Softmax", outputs=5))
    figures = run([path], bars, tmp_path / "out", 24, rectangle=1, brightness=255, step=100)
    assert (figures["kind"], figures["silent"]) == ("classifier", 0)
    assert figures["found"] > 0
    for file in (tmp_path / "out" / "failures").iterdir():
        pair = [
            cv2.imread(str(each))[..., ::-1].transpose(2, 0, 1) / 255
            for each in (file, bars / f"{int(file.name[:6])}.png")
        ]
        assert np.ptp(run_onnx(path.read_bytes(), pair).argmax(axis=1)) > 0


def test_a_network_that_torch_runs_differently_is_refused(laps, tmp_path, monkeypatch):
    monkeypatch.setitem(operators.OPERATORS, "Relu", lambda given, x: x.clamp(min=-0.05))
    with pytest.raises(InputError, match="other numbers in torch than in onnxruntime"):
        run([SHIPPED_MODEL], laps, tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("stop", [KeyboardInterrupt, InputError])
def test_a_run_that_is_stopped_between_two_files_keeps_whole_seeds(stop, laps, tmp_path, monkeypatch):
    written, png = itertools.count(), writer.png

    def failing(image, mark):
        if next(written) > 12 and mark:
            raise stop("Lost.")
        return png(image, mark)

    monkeypatch.setattr(writer, "png", failing)
    if stop is InputError:
        with pytest.raises(InputError, match=r"Lost\. What was found until then is in"):
            run([SHIPPED_MODEL], laps, tmp_path / "out", 40)
    else:
        figures = run([SHIPPED_MODEL], laps, tmp_path / "out", 40)
        assert figures["stopped_by"] == "interrupt"
        audit([SHIPPED_MODEL], laps, tmp_path / "out", figures)
    assert 3 < len(stored(tmp_path / "out")["seeds"]) == len(list(tmp_path.glob("out/seeds/*"))) < 14


def test_a_video_too_long_to_hold_gives_its_seeds_in_the_same_order(tmp_path, monkeypatch):
    video = cv2.VideoWriter(str(tmp_path / "v.avi"), cv2.VideoWriter_fourcc(*"MJPG"), 20, (32, 24))
    for number in range(20):
        video.write(np.full((24, 32, 3), 10 * number, np.uint8))
    video.release()
    monkeypatch.setattr(seeds, "HELD_BYTES", 3 * 24 * 32 * 3)
    drawn = list(
        seeds.frame_seeds(
            open_recording(tmp_path / "v.avi"), *load_models([SHIPPED_MODEL]), 5, np.inf, lambda *_: None
        )
    )
    assert [round(seed.item.mean() / 10) for seed in drawn] == np.random.default_rng(5).permutation(
        20
    ).tolist()


@pytest.mark.parametrize(
    ("models", "table", "settings", "said"),
    [
        (["a", "a"], None, {}, "never disagree"),
        (["a", SHIPPED_MODEL], None, {}, "cannot be compared"),
        (["a", "three"], None, {}, "outputs are not like"),
        (["a"], "0,1", {}, "has 2 columns"),
        (["a"], ",".join(["0.5"] * 20), {}, "no column holds only 0 and 1"),
        (["a"], ",".join(["nan"] * 20), {}, "no finite number"),
        (["a"], None, {"addable": (19,)}, "no column 19"),
        (["a"], None, {"constraints": ("dirt",)}, "does not suit"),
        (["a"], None, {"output_index": 2}, "has 2 outputs"),
        (["sine"], None, {}, "sine: has the operator Sin,"),
        ([SHIPPED_MODEL], None, {"task": "classifier"}, "for plain ONNX files"),
        ([SHIPPED_MODEL], None, {"tolerance": 5}, "limit is .*--failure-px"),
        (["a"], None, {"failure_px": 5}, "limit is .*--tolerance"),
        (["a"], None, {"tolerance": 5}, "taken for a classifier"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(models, table, settings, said, rows, tmp_path):
    for name, network in (
        ("a", classifier(1)),
        ("three", classifier(1, 3)),
        ("sine", classifier(1, 2, "Sin")),
    ):
        saved(tmp_path / name, network)
    if table:
        (tmp_path / "rows.csv").write_text(table)
    with pytest.raises(InputError, match=said):
        run([tmp_path / each for each in models], tmp_path / "rows.csv", tmp_path / "out", **settings)
    assert not list(tmp_path.glob("*out*"))


def test_a_python_caller_gets_a_typed_result_and_nothing_is_printed(rows, tmp_path, capfd):
    network, table = str(saved(tmp_path / "net.onnx", classifier(1, 3))), str(tmp_path / "rows.csv")
    options, stages = ExploreOptions(added=np.int64(4), addable=np.arange(12), constraints="features"), set()
    result = explore_models(
        network,
        table,
        str(tmp_path / "out"),
        options=options,
        count=30,
        progress=lambda *told: stages.add(told[0]),
    )
    failures = np.loadtxt(tmp_path / "out" / "failures.csv", delimiter=",")
    assert (result.out, result.seeds, result.stopped_by) == (tmp_path / "out", 30, "count")
    assert result.constraints["features"].found == result.found == len(failures) > 0
    assert stored(result.out)["settings"]["addable"] == list(range(12))
    covered = measure_coverage(network, [table, result.out / "failures.csv"])
    assert (covered.frames, covered.coverage) == (30 + len(failures), result.models[0].coverage_after)
    assert [layer.neurons for layer in covered.layers] == [12, 3]
    assert (stages, capfd.readouterr()) == ({"Exploring, in seeds"}, ("", ""))


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"brightness": 256}, "brightness/--levels: must be a whole number from 1 to 255, not 256"),
        ({"steps": 1.5}, "--steps: must be a whole number"),
        ({"failure_px": 0}, "failure_px/--failure-px"),
        ({"addable": [-1]}, "--addable"),
        ({"rectangle": 0}, "--rectangle: must be a share"),
        ({"monitor_weight": float("nan")}, "--monitor-weight"),
        ({"tolerance": 0}, "--tolerance"),
        ({"threshold": 1}, "--threshold"),
        ({"constraints": ["fog"]}, "one of lighting"),
        ({"task": "ranking"}, "one of regression"),
    ],
)
def test_an_option_out_of_its_range_is_refused(options, said):
    with pytest.raises(InputError, match=said):
        ExploreOptions(**options)


def test_so_are_the_functions_own_arguments(laps, tmp_path):
    for keywords in ({"count": 0}, {"seconds": -1}, {"preset": "grey"}):
        with pytest.raises(InputError, match=f"--{next(iter(keywords))}: must be"):
            explore_models(SHIPPED_MODEL, laps, tmp_path / "out", **keywords)
    with pytest.raises(InputError, match="no network"):
        explore_models([], laps, tmp_path / "out")
    with pytest.raises(InputError, match="no data"):
        measure_coverage(SHIPPED_MODEL, [])
    with pytest.raises(InputError, match="--threshold: must be"):
        measure_coverage(SHIPPED_MODEL, laps, threshold=-0.1)
