import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest

from lapproof.serialise import INLINE, NOT_IN_JSON, UNLESS_NONE, Serialisable, as_json


@dataclass(frozen=True)
class Cost:
    seconds: float


@dataclass(frozen=True)
class Outcome(Serialisable):
    out: Path
    values: tuple
    cost: Cost | None = field(metadata=INLINE)
    note: str | None = field(metadata=UNLESS_NONE)
    model: object = field(default=print, metadata=NOT_IN_JSON)


def test_a_results_fields_are_its_keys():
    values = np.float32([0.5, np.nan]), np.int64(3), {"a": Cost(math.inf)}, None, True
    plain = [[0.5, None], 3, {"a": {"seconds": None}}, None, True]
    assert Outcome(Path("m"), values, Cost(2.0), "x").facts == {
        "out": "m",
        "values": plain,
        "seconds": 2,
        "note": "x",
    }
    assert Outcome(Path("m"), (), None, None).facts == {"out": "m", "values": []}


def test_what_has_no_json_form_is_refused():
    with pytest.raises(TypeError, match="bytes"):
        as_json([b"x"])


def test_an_inline_parts_keys_are_attributes_too():
    outcome = Outcome(Path("m"), (), Cost(2.0), None)
    assert outcome.seconds == 2.0
    assert not hasattr(outcome, "minutes")
    assert not hasattr(Outcome(Path("m"), (), None, None), "seconds")
