"""Which execution provider runs each node of a graph, read from onnxruntime's profile of one run.

A session lists the providers that it registered, even one that was given no node.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from vehicle.sessions import NAMES

# Convolutions and matrix products, in their fused and quantised forms too: nearly all of a network's work.
_HEAVY = re.compile("Conv|Gemm|MatMul|Einsum|Attention|LSTM|GRU|RNN")
_COPIES = ("MemcpyFromHost", "MemcpyToHost")  # onnxruntime adds these between devices


@dataclass(frozen=True)
class Placement:
    """The nodes as they run: after fusion, and with each TensorRT engine as one."""

    provider: str  # the one that was asked for
    taken: int  # how many nodes it runs
    elsewhere: tuple[tuple[str, str], ...]  # the provider and the operator of each of the others

    @classmethod
    def from_profile(cls, profile: str, provider: str) -> Placement:
        short = {name: key for key, name in NAMES.items()}
        nodes = [
            (short[event["args"]["provider"]], event["args"]["op_name"])
            for event in json.loads(profile)
            if event["name"].endswith("_kernel_time") and event["args"]["op_name"] not in _COPIES
        ]
        elsewhere = tuple(node for node in nodes if node[0] != provider)
        return cls(provider, len(nodes) - len(elsewhere), elsewhere)

    def problem(self) -> str | None:
        """Why the provider cannot be said to run the network, or None if it does."""
        if heavy := [node for node in self.elsewhere if _HEAVY.search(node[1])]:
            return f"onnxruntime runs {_listed(heavy)}"
        if not self.taken:
            return f"it was given no node, and onnxruntime runs {_listed(self.elsewhere)}"
        return None

    def __str__(self) -> str:
        return f"every node but {_listed(self.elsewhere)}" if self.elsewhere else "every node"


def _listed(nodes: Iterable[tuple[str, str]]) -> str:
    """As in "2 Conv, 1 Gemm on cuda and 1 Cast on cpu"."""
    operators: dict[str, list[str]] = {}
    for (provider, operator), count in Counter(nodes).most_common():
        operators.setdefault(provider, []).append(f"{count} {operator}")
    return " and ".join(f"{', '.join(counted)} on {provider}" for provider, counted in operators.items())
