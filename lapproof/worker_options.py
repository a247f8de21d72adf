"""`--workers` and `--cluster`, for every command that has independent work."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from lapproof.arguments import whole
from offline_verify.methods import MOST_WORKERS

if TYPE_CHECKING:
    from offline_verify.workers import Workers


def add_workers(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "--workers",
        type=whole(1, MOST_WORKERS),
        metavar="N",
        help="local processes to use (default: one a core, up to 8)",
    )
    where.add_argument(
        "--cluster",
        type=_address,
        metavar="ADDRESS",
        help="use the workers of this Dask scheduler instead, such as tcp://HOST:8786",
    )


def open_workers(arguments: argparse.Namespace, fresh: bool = False) -> Workers:
    """For a `with` block. Give `fresh` if the tasks use torch or onnxruntime."""
    from offline_verify.workers import Workers

    if arguments.cluster:
        import logging

        logging.disable()  # Dask logs a traceback for each fault that we put into one message
    return Workers(arguments.workers, arguments.cluster, fresh)


def _address(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("is empty; give the scheduler's address, such as tcp://HOST:8786")
    return text.strip()
