"""`lapproof check`."""

from __future__ import annotations

import argparse
import shlex
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lapproof.cli import audit
from lapproof.cli.command import BAD_INPUT, EXIT_CODES, Commands, Output, add_command
from lapproof.cli.network_files import add_arithmetic, evidence_lines
from lapproof.cli.options import add_timeout, add_workers, open_workers, use_one_blas_thread
from lapproof.cli.terminal import progress_bars
from lapproof.cli.text.verdicts import attempt_lines, duration
from lapproof.errors import InputError
from lapproof.offline_verify.methods import METHODS

DEFAULT_TIMEOUT_S = 600.0
NOT_AUDITED = "NOT AUDITED: with --no-audit, a proof rests on the word of the search."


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
    add_timeout(check, DEFAULT_TIMEOUT_S, "each instance with its audit, whatever a suite's rows say")
    check.set_defaults(timeout=None)
    add("--save-proof", type=Path, metavar="P", help="write the proof, or the witness, to this file")
    add("--reuse", type=Path, metavar="P", help="start from the proof of a similar problem")
    add("--result-file", type=Path, metavar="FILE", help="write the result in VNN-COMP's format")
    add("--out", type=Path, metavar="DIR", help="with SUITE: a new folder for the results and proofs")
    add("--method", choices=METHODS, metavar="NAME", help=f"one of {', '.join(METHODS)}")
    add("--no-audit", action="store_true", help="take a proof as the search gives it, without the auditor")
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
    from lapproof.offline_verify.standalone.check import check_network
    from lapproof.offline_verify.standalone.checking import result_file_text

    with open_workers(arguments) as workers, progress_bars() as progress:
        result = check_network(
            arguments.network,
            arguments.property,
            timeout_s=max(deadline - time.monotonic(), 1e-9),  # the imports count too
            save_proof=arguments.save_proof,
            reuse=arguments.reuse,
            method=arguments.method,
            float32=arguments.float32,
            normalise=not arguments.no_normalise,
            audit=not arguments.no_audit,
            workers=workers,
            progress=progress,
        )
    if arguments.result_file:
        arguments.result_file.parent.mkdir(parents=True, exist_ok=True)
        arguments.result_file.write_text(result_file_text(result.outcome))
    data = result.facts
    first = f"{result.verdict} after {duration(data['solve_s'])} ({data['method']})"
    if data["audited"]:
        first += f", audited in {duration(data['audit_s'])}"
    lines = [first, *evidence_lines(data), *attempt_lines(data["attempts"])]
    if result.proved and not data["audited"]:
        lines.append(NOT_AUDITED)
    if result.verdict == "unknown" and data["saved"]:
        lines.append(f"The proof was saved. To audit it with no time limit: {_audit_command(arguments)}")
    return Output(data, "\n".join(lines), EXIT_CODES[result.verdict])


def _audit_command(arguments: argparse.Namespace) -> str:
    files = map(str, (arguments.save_proof, arguments.network, arguments.property))
    flags = [
        f"--{name.replace('_', '-')}" for name in ("float32", "no_normalise") if getattr(arguments, name)
    ]
    return shlex.join(["lapproof", "audit", *files, *flags])


def _clear_result(path: Path, proof: Path | None) -> None:
    """An earlier result is emptied first, or a script would take it for that of a run which failed."""
    from lapproof.staging import require_new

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
    from lapproof.offline_verify.standalone.check import Asked
    from lapproof.offline_verify.standalone.instances import read_instances, why_no_proof
    from lapproof.offline_verify.standalone.suite import check_suite
    from lapproof.staging import require_new

    if arguments.out:
        require_new(arguments.out)
    instances = read_instances(suite, arguments.timeout, DEFAULT_TIMEOUT_S)
    asked = Asked(
        arguments.method, arguments.float32, not arguments.no_normalise, audit=not arguments.no_audit
    )
    reason = why_no_proof(suite)
    with open_workers(arguments) as workers, progress_bars() as progress:
        results = check_suite(instances, asked, workers, arguments.out, progress)
    counts = {name: Counter(each["verdict"] for each in results)[name] for name in EXIT_CODES}
    verdict = "violated" if counts["violated"] else "unknown" if counts["unknown"] or reason else "proved"
    decided = [each for each in results if each["verdict"] != "unknown"]
    data = {
        "verdict": verdict,
        "reason": reason if verdict == "unknown" else None,
        "audited": bool(decided) and all(each["audited"] for each in decided),
        "counts": counts,
        "errors": sum(bool(each["error"]) for each in results),
        "instances": results,
        "solve_s": sum(each["solve_s"] for each in results),
        "audit_s": sum(each["audit_s"] for each in results),
        "seconds": time.monotonic() - started,
        "arithmetic": "float32" if arguments.float32 else "real",
    }
    return Output(
        data, _suite_text(data, arguments.out), BAD_INPUT if data["errors"] else EXIT_CODES[verdict]
    )


def _suite_text(data: Mapping[str, Any], out: Path | None) -> str:
    lines = [
        f"{each['instance']:>4}  {each['verdict']:<8} {duration(each['seconds']):>8}  {each['network']}  "
        f"{each['property']}" + (f": {each['reason']}" if each["reason"] else "")
        for each in data["instances"]
    ]
    tally = ", ".join(f"{count} {name}" for name, count in data["counts"].items())
    if data["errors"]:
        tally += f" ({data['errors']} unreadable)"
    lines.append(f"{tally}, in {duration(data['seconds'])}.")
    if data["audited"]:
        lines.append(f"Each proof and witness was audited, which took {duration(data['audit_s'])} in all.")
    elif any(each["verdict"] == "proved" and not each["audited"] for each in data["instances"]):
        lines.append(NOT_AUDITED)
    if data["reason"]:
        lines.append(f"The verdict is unknown: {data['reason']}.")
    if out:
        lines.append(f"Wrote {out}")
    return "\n".join(lines)
