"""`lapproof check`."""

from __future__ import annotations

import argparse
import time
from collections import Counter
from pathlib import Path
from typing import Any

from lapproof import audit
from lapproof.arguments import add_timeout
from lapproof.command import BAD_INPUT, EXIT_CODES, Commands, Output, add_command
from lapproof.network_files import add_arithmetic, evidence_lines
from lapproof.progress import progress_bars
from lapproof.solver_options import use_one_blas_thread
from lapproof.verdict_text import attempt_lines, duration
from lapproof.worker_options import add_workers, open_workers
from monitor.errors import InputError
from offline_verify.methods import METHODS

DEFAULT_TIMEOUT_S = 600.0


def register(commands: Commands) -> None:
    check = add_command(
        commands,
        "check",
        _check,
        "prove or refute VNN-LIB properties of an ONNX or .nnet network",
        "lapproof check net.onnx prop.vnnlib --timeout 60 --save-proof prop.proof\n"
        "  lapproof check acasxu/instances.csv --out results",
    )
    add = check.add_argument
    add("network", type=Path, metavar="NET|SUITE", help="an ONNX or .nnet file, or an instances.csv")
    add("property", type=Path, nargs="?", metavar="PROP", help="with NET: a VNN-LIB file of what is unsafe")
    add_timeout(check, DEFAULT_TIMEOUT_S, "each instance, whatever a suite's rows say")
    check.set_defaults(timeout=None)
    add("--save-proof", type=Path, metavar="P", help="write the proof, or the witness, to this file")
    add("--reuse", type=Path, metavar="P", help="start from the proof of a similar problem")
    add("--result-file", type=Path, metavar="FILE", help="write the result in VNN-COMP's format")
    add("--out", type=Path, metavar="DIR", help="with SUITE: a new folder for the results and proofs")
    add("--method", choices=METHODS, metavar="NAME", help=f"one of {', '.join(METHODS)}")
    add_arithmetic(check)
    add_workers(check)
    audit.register(commands)


def _check(arguments: argparse.Namespace) -> Output:
    deadline = time.monotonic() + (arguments.timeout or DEFAULT_TIMEOUT_S)
    use_one_blas_thread()
    if arguments.result_file:
        _clear_result(arguments.result_file, arguments.save_proof)
    if arguments.property is None:
        return _check_suite(arguments)
    if arguments.out:
        raise InputError("--out is for a suite. For one instance, use --save-proof or --result-file.")
    from offline_verify.check_job import check_network
    from offline_verify.checking import result_file_text

    with open_workers(arguments) as workers, progress_bars() as report:
        result = check_network(
            arguments.network,
            arguments.property,
            timeout_s=max(deadline - time.monotonic(), 1e-9),  # the imports count too
            save_proof=arguments.save_proof,
            reuse=arguments.reuse,
            method=arguments.method,
            float32=arguments.float32,
            normalise=not arguments.no_normalise,
            workers=workers,
            progress=report,
        )
    if arguments.result_file:
        arguments.result_file.parent.mkdir(parents=True, exist_ok=True)
        arguments.result_file.write_text(result_file_text(result.outcome))
    data = result.facts
    lines = [
        f"{result.verdict} after {duration(data['solve_s'])} ({data['method']})",
        *evidence_lines(data),
        *attempt_lines(data["attempts"]),
    ]
    return Output(data, "\n".join(lines), EXIT_CODES[result.verdict])


def _clear_result(path: Path, proof: Path | None) -> None:
    """An earlier result is emptied first, or a script would take it for that of a run which failed."""
    from vehicle.staging import require_new

    if proof and path.resolve() == proof.resolve():
        raise InputError(f"{path}: is to hold both the proof and the result. Name two files.")
    if path.is_file():
        with path.open("rb") as file:
            first = file.readline(16)
        if first in (b"", b"sat\n", b"unsat\n", b"unknown\n", b"timeout\n"):
            path.write_bytes(b"")
            return
    require_new(path)


def _check_suite(arguments: argparse.Namespace) -> Output:
    suite, started = arguments.network, time.monotonic()
    if not (suite.is_dir() or suite.suffix.lower() == ".csv"):
        raise InputError(
            f"{suite}: a network needs a property. Run 'lapproof check NET PROP', or give a .csv."
        )
    for flag in ("save_proof", "reuse", "result_file"):
        if getattr(arguments, flag):
            raise InputError(f"--{flag.replace('_', '-')} is for one instance. A suite takes --out DIR.")
    from offline_verify.check_job import Asked
    from offline_verify.instances import read_instances
    from offline_verify.suite import check_suite
    from vehicle.staging import require_new

    if arguments.out:
        require_new(arguments.out)
    instances = read_instances(suite, arguments.timeout, DEFAULT_TIMEOUT_S)
    asked = Asked(arguments.method, arguments.float32, not arguments.no_normalise)
    with open_workers(arguments) as workers, progress_bars() as report:
        results = check_suite(instances, asked, workers, arguments.out, report)
    counts = {name: Counter(each["verdict"] for each in results)[name] for name in EXIT_CODES}
    verdict = "violated" if counts["violated"] else "unknown" if counts["unknown"] else "proved"
    errors = [each["error"] for each in results if each["error"]]
    data: dict[str, Any] = {"verdict": verdict, "counts": counts, "errors": len(errors), "instances": results}
    data |= {"solve_s": sum(each["solve_s"] for each in results), "seconds": time.monotonic() - started}
    data["arithmetic"] = "float32" if arguments.float32 else "real"
    lines = [
        f"{each['instance']:>4}  {each['verdict']:<8} {duration(each['seconds']):>8}  {each['network']}  "
        f"{each['property']}" + (f": {each['reason']}" if each["reason"] else "")
        for each in results
    ]
    tally = ", ".join(f"{count} {name}" for name, count in counts.items())
    lines.append(f"{tally}{f' ({len(errors)} unreadable)' * bool(errors)}, in {duration(data['seconds'])}.")
    lines += [f"Wrote {arguments.out}"] * bool(arguments.out)
    return Output(data, "\n".join(lines), BAD_INPUT if errors else EXIT_CODES[verdict])
