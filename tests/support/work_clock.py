"""A clock that runs only while numbers are multiplied by a network's weights, for tests of deadlines."""

import dataclasses
import time

import numpy as np

from lapproof.offline_verify.solver.deadline import GRACE_S
from lapproof.offline_verify.solver.layout import Layout
from lapproof.offline_verify.spec.network import Network

ROW_S = 1e-4  # for one row to go through the whole network


class WorkClock:
    """Stands in for `time.monotonic`. Work counts if it uses `self.network`, or any `Layout`."""

    def __init__(self, monkeypatch, network):
        self.now = self.last_look = self.longest_gap = 0.0
        product_s = ROW_S / sum(layer.weight.size for layer in network.layers)
        clock, layout_of = self, Layout.of

        class Weights(np.ndarray):
            def __array_ufunc__(self, ufunc, method, *inputs, **options):
                inputs = [np.asarray(given) if isinstance(given, Weights) else given for given in inputs]
                result = getattr(ufunc, method)(*inputs, **options)
                if ufunc is np.matmul:
                    clock.now += product_s * np.size(result) * inputs[0].shape[-1]
                elif ufunc in (np.absolute, np.maximum, np.minimum) and method == "__call__":
                    return result.view(Weights)
                return result

        def counted(layers):
            return tuple(dataclasses.replace(layer, weight=layer.weight.view(Weights)) for layer in layers)

        self.network = Network(counted(network.layers))
        monkeypatch.setattr(Layout, "of", lambda layers, *rest: layout_of(counted(layers), *rest))
        monkeypatch.setattr(time, "monotonic", self)

    def __call__(self):
        self.longest_gap = max(self.longest_gap, self.now - self.last_look)
        self.last_look = self.now
        return self.now

    def run(self, work, seconds, most_rows=1200):
        """`work(deadline)`, which must look at the clock every `most_rows` rows and end in time."""
        self.last_look, self.longest_gap, deadline = self.now, 0.0, self.now + seconds
        try:
            return work(deadline)
        finally:
            late_s = self() - deadline
            assert late_s <= GRACE_S + most_rows * ROW_S, f"it ended {late_s:.2f} s late"
            assert self.longest_gap <= most_rows * ROW_S, f"{self.longest_gap / ROW_S:.0f} rows with no look"
