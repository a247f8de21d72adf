"""`lapproof robust`."""

from __future__ import annotations

import argparse
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lapproof.cli.command import EXIT_CODES, Commands, Output, add_command
from lapproof.cli.network_files import add_arithmetic
from lapproof.cli.options import (
    add_timeout,
    add_workers,
    allow_negative_lists,
    finite,
    numbers,
    open_workers,
    positive,
    use_one_blas_thread,
    whole,
)
from lapproof.cli.terminal import progress_bars
from lapproof.cli.text.robustness import finding_lines
from lapproof.cli.text.verdicts import duration
from lapproof.errors import InputError

if TYPE_CHECKING:
    from lapproof.offline_verify.robustness.deciding import Decision, Scale
    from lapproof.offline_verify.spec.robustness import Question

Values = dict[str, Any]  # eps, confidence and pixels; None where one is not given
_MIN_EPS = 1e-6  # of the widest input: where a search starts


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "robust",
        _robust,
        "prove that no small change flips a confident decision, anywhere in a box",
        "lapproof robust net.onnx --lower 0,0,1 --upper 1,8,4 --eps 0.01 --confidence 0.8\n"
        "  lapproof robust m1 --eps 0.002 --search pixels",
    )
    allow_negative_lists(parser)
    add = parser.add_argument
    add("subject", type=Path, metavar="NET|MODEL", help="an ONNX or .nnet file that gives logits, or a model")
    add("--eps", type=positive, metavar="E", help="the largest change of any input; for a model, in widths")
    add("--confidence", type=finite, metavar="K", help="only decisions with a softmax above K must hold")
    add("--pixels", type=positive, metavar="P", help="for a model: the waypoint moves by at most this")
    add("--search", choices=("eps", "confidence", "pixels"), help="find the best that can be proved")
    add_timeout(parser, 60, "all the work")
    add_workers(parser)
    files = parser.add_argument_group("for a network file")
    add = files.add_argument
    add("--lower", type=numbers, metavar="A,B,...", help="each input's lower bound, or one for all")
    add("--upper", type=numbers, metavar="A,B,...", help="each input's upper bound, or one for all")
    add("--sensitive", type=_indices, metavar="I,J,...", help="fairness: only these inputs differ (from 0)")
    add("--save-proof", type=Path, metavar="P", help="write the proof, or the witness, to this file")
    add_arithmetic(files)


def _indices(text: str) -> list[int]:
    return [whole()(word.strip()) for word in text.split(",")]


def _robust(arguments: argparse.Namespace) -> Output:
    use_one_blas_thread()
    values = {name: getattr(arguments, name) for name in ("eps", "confidence", "pixels")}
    if arguments.search and values[arguments.search] is not None:
        raise InputError(f"--search {arguments.search} finds that value. Leave out --{arguments.search}.")
    named = {name for name, value in values.items() if value is not None} | {arguments.search} - {None}
    arguments.subject.stat()  # a wrong path is neither kind of subject
    data = (_of_model if arguments.subject.is_dir() else _of_file)(arguments, values, named)
    findings = finding_lines(data)
    text = "\n".join([f"{data['verdict']} after {duration(data['solve_s'])}: {data['statement']}", *findings])
    data |= {"question": f"In {arguments.subject}, {data['statement']}.", "findings": findings}
    return Output(data, text, EXIT_CODES[data["verdict"]])


def _of_file(arguments: argparse.Namespace, values: Values, named: set[str]) -> dict[str, Any]:
    from lapproof.offline_verify.robustness.deciding import Scale
    from lapproof.offline_verify.robustness.evidence import Asked, decision_bytes
    from lapproof.offline_verify.robustness.files import load_classifier
    from lapproof.staging import require_new, write_new

    sensitive = arguments.sensitive
    if not (arguments.lower and arguments.upper) or named | ({"eps"} if sensitive else set()) != {
        "eps",
        "confidence",
    }:
        raise InputError("a network file takes --lower, --upper, --confidence, and --eps or --sensitive.")
    if arguments.save_proof:
        require_new(arguments.save_proof)
    classifier = load_classifier(
        arguments.subject, arguments.lower, arguments.upper, not arguments.no_normalise, arguments.float32
    )
    widest = max(float((classifier.upper - classifier.lower).max()), 1e-30)
    scales = {
        "eps": Scale.geometric(_MIN_EPS * widest, 1.01 * widest),
        "confidence": Scale.confidences(classifier.network.outputs),
    }
    data, decision = _settle(
        arguments,
        values,
        lambda at: classifier.question(at["eps"] or math.inf, at["confidence"], sensitive),
        scales,
    )
    given = {name: getattr(arguments, name) for name in ("lower", "upper", "sensitive", "float32")}
    asked = Asked(
        eps=data["eps"], confidence=data["confidence"], normalise=not arguments.no_normalise, **given
    )
    if arguments.save_proof and data["verdict"] != "unknown":
        write_new(arguments.save_proof, decision_bytes(asked, decision))
    return data | {"statement": asked.statement()}


def _of_model(arguments: argparse.Namespace, values: Values, named: set[str]) -> dict[str, Any]:
    from lapproof.offline_verify.continuous.verdict import model_verdict, stored_records, why_empty
    from lapproof.offline_verify.robustness import car
    from lapproof.offline_verify.robustness.deciding import Scale
    from lapproof.offline_verify.robustness.turns import TURNS, fit_turn_head
    from lapproof.offline_verify.spec.obligations import ParsedHead
    from lapproof.offline_verify.spec.properties import Robustness
    from lapproof.offline_verify.spec.robustness import SameClass
    from lapproof.vehicle.model.folder import load_model

    if arguments.lower or arguments.upper or arguments.sensitive or arguments.no_normalise:
        raise InputError(f"{arguments.subject}: a model brings its own box. Leave out the options for files.")
    if arguments.save_proof:
        raise InputError("a model keeps its own proofs. List this in its properties.toml, and run 'verify'.")
    if named not in ({"eps", "confidence"}, {"eps", "pixels"}) or (values["eps"] or 0) > 1:
        raise InputError("a model takes --eps, a share of each width up to 1, and --confidence or --pixels.")
    if values["confidence"] is not None:
        SameClass(values["confidence"])  # refuses a bad one before the head is fitted
    model = load_model(arguments.subject)
    head, turns = ParsedHead(model.head), None
    if "confidence" in named:
        turns = car.stored_turn_head(model, stored_records(model)) or fit_turn_head(model.trained_on)

    def owed(at: Values) -> car.RobustObligation:
        asked = Robustness(name="robust", **{name: at[name] for name in values})
        return car.robust_obligation(model, head, asked, turns)

    scales = {
        "eps": Scale.geometric(_MIN_EPS, 1),
        "confidence": Scale.confidences(len(TURNS)),
        "pixels": Scale.geometric(224 if math.isfinite(head.range[0]) else 1e5, 0.01),
    }
    data, _ = _settle(arguments, values, lambda at: owed(at).question, scales)
    final = owed(data)
    coverage = car.robust_coverage(model, final)
    empty = why_empty(final.by_construction(), coverage.vacuous)
    if (verdict := model_verdict([data["verdict"]], [not empty])) != data["verdict"]:
        data |= {"verdict": verdict, "reason": f"it holds, but {empty}", "leaves": None}
        if data["search"]:
            data["search"]["proved_at"] = None
    return (
        data
        | car.robust_facts(model, final.property)
        | {
            "by_construction": final.by_construction(),
            "coverage": coverage.share,
            "covered_frames": coverage.frames,
            "held_out_frames": len(model.held_out.labels),
            "labels_agree": coverage.labels_agree,
        }
    )


def _settle(
    arguments: argparse.Namespace,
    values: Values,
    ask: Callable[[Values], Question],
    scales: Mapping[str, Scale],
) -> tuple[dict[str, Any], Decision]:
    from lapproof.offline_verify.robustness.deciding import decide, strongest
    from lapproof.offline_verify.solver.bab import Budget
    from lapproof.offline_verify.spec.outcome import outcome_facts

    started, name, search = time.monotonic(), arguments.search, None
    with open_workers(arguments) as workers, progress_bars() as progress:

        def tick(_: object) -> None:
            progress("Seconds of the limit", int(time.monotonic() - started), math.ceil(arguments.timeout))

        effort = Budget(started + arguments.timeout, workers, watch=tick)
        if name:
            found = strongest(lambda value: ask(values | {name: value}), scales[name], effort, progress)
            decision, values = found.decision, values | {name: found.value}
            proved_at = found.value if decision.settled.outcome.verdict == "proved" else None
            search = {"parameter": name, "proved_at": proved_at, "violated_at": found.violated_at}
        else:
            decision = decide(ask(values), effort)
    facts = outcome_facts(decision.settled.outcome)
    del facts["margin"]
    for key in ("witness", "witness_outputs"):
        if both := facts[key]:
            facts[key] = [both[: len(both) // 2], both[len(both) // 2 :]]
    return {
        "command": "robust",
        **facts,
        "vacuous": decision.vacuous,
        **values,
        "sensitive": arguments.sensitive,
        "search": search,
        "arithmetic": "float32" if ask(values).float32 else "real",
        "solve_s": time.monotonic() - started - decision.settled.audit_s,
        "audit_s": decision.settled.audit_s,
    }, decision
