"""`lapproof robust`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from lapproof.cli.command import EXIT_CODES, Commands, Output, add_command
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
from lapproof.cli.proof_options import add_arithmetic
from lapproof.cli.terminal import progress_bars
from lapproof.cli.text.verdicts import duration
from lapproof.errors import InputError

if TYPE_CHECKING:
    from lapproof.offline_verify.standalone.robust import RobustResult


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
    add("--save-proof", type=Path, metavar="P", help="write the proof, or the counterexample, to this file")
    add_arithmetic(files)


def _indices(text: str) -> list[int]:
    return [whole()(word.strip()) for word in text.split(",")]


def _robust(arguments: argparse.Namespace) -> Output:
    use_one_blas_thread()
    arguments.subject.stat()  # a wrong path is neither kind of subject
    result = _of_model(arguments) if arguments.subject.is_dir() else _of_file(arguments)
    lines = [f"{result.verdict} after {duration(result.solve_s)}: {result.statement}", *result.findings]
    return Output(result, "\n".join(lines), EXIT_CODES[result.verdict])


def _of_file(arguments: argparse.Namespace) -> RobustResult:
    from lapproof.offline_verify.standalone.robust import robust_network

    if not (arguments.lower and arguments.upper) or arguments.pixels:
        raise InputError("a network file takes --lower, --upper, --confidence, and --eps or --sensitive.")
    with open_workers(arguments) as workers, progress_bars() as progress:
        return robust_network(
            arguments.subject,
            lower=arguments.lower,
            upper=arguments.upper,
            eps=arguments.eps,
            confidence=arguments.confidence,
            sensitive=arguments.sensitive,
            search=arguments.search,
            float32=arguments.float32,
            normalise=not arguments.no_normalise,
            save_proof=arguments.save_proof,
            timeout_s=arguments.timeout,
            workers=workers,
            progress=progress,
        )


def _of_model(arguments: argparse.Namespace) -> RobustResult:
    from lapproof.offline_verify.continuous.robust import robust_model

    if arguments.lower or arguments.upper or arguments.sensitive or arguments.no_normalise:
        raise InputError(f"{arguments.subject}: a model brings its own box. Leave out the options for files.")
    if arguments.save_proof:
        raise InputError("a model keeps its own proofs. List this in its properties.toml, and run 'verify'.")
    with open_workers(arguments) as workers, progress_bars() as progress:
        return robust_model(
            arguments.subject,
            eps=arguments.eps,
            confidence=arguments.confidence,
            pixels=arguments.pixels,
            search=arguments.search,
            timeout_s=arguments.timeout,
            workers=workers,
            progress=progress,
        )
