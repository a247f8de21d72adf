"""A model's properties, as the user writes them in TOML. See docs/verify.md."""

from __future__ import annotations

from typing import Literal

import pydantic

from lapproof.settings import Settings, parse_settings

MAX_PROPERTIES = 100
STRAIGHT_AHEAD = 0.5  # v


class Limits(Settings):
    """Limits on one of the head's outputs. `below` and `above` exclude the limit itself."""

    output: Literal["v", "probe"] = "v"
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None

    @pydantic.model_validator(mode="after")
    def _leave_room(self) -> Limits:
        lows = [limit for limit in (self.at_least, self.above) if limit is not None]
        highs = [limit for limit in (self.at_most, self.below) if limit is not None]
        if not lows and not highs:
            raise ValueError("give at least one of at_least, above, at_most and below")
        if lows and highs and max(lows) > min(highs):
            raise ValueError("the lower limit is above the upper one")
        return self

    def sides(self) -> list[tuple[float, float, bool]]:
        """Each limit as (sign, value, strict), meaning `sign * output <= sign * value`, or `<` if strict."""
        every = [(-1.0, self.at_least, False), (-1.0, self.above, True)]
        every += [(1.0, self.at_most, False), (1.0, self.below, True)]
        return [(sign, value, strict) for sign, value, strict in every if value is not None]


class Property(Settings):
    """A `[[property]]` table. For every point of the domain: if `when` holds, so does `require`."""

    name: str = pydantic.Field(min_length=1, max_length=80)
    when: Limits | None = None
    require: Limits


class Robustness(Settings):
    """A `[[robust]]` table, about every two points of the Flatten box within `eps` of each width."""

    name: str = pydantic.Field(min_length=1, max_length=80)
    eps: float = pydantic.Field(gt=0, le=1)
    confidence: float | None = pydantic.Field(default=None, gt=0, lt=1)
    pixels: float | None = pydantic.Field(default=None, gt=0)

    @pydantic.model_validator(mode="after")
    def _one_form(self) -> Robustness:
        if (self.confidence is None) == (self.pixels is None):
            raise ValueError("give either confidence or pixels")
        return self

    def statement(self) -> str:
        change = f"features that change by up to {100 * self.eps:.6g}% of each neuron's width"
        if self.pixels is not None:
            return f"{change} move the waypoint by at most {self.pixels:g} px"
        return f"{change} keep a left, straight or right that had a confidence above {self.confidence}"


class PropertyFile(Settings):
    """The whole of properties.toml."""

    version: Literal[1] = 1
    property: list[Property] = pydantic.Field(default=[], max_length=MAX_PROPERTIES)
    robust: list[Robustness] = pydantic.Field(default=[], max_length=MAX_PROPERTIES)

    @pydantic.model_validator(mode="after")
    def _names_differ(self) -> PropertyFile:
        names = [table.name for table in self.property] + [table.name for table in self.robust]
        if not names:
            raise ValueError("it lists no property. Add a [[property]] table")
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two properties are named '{repeated[0]}'. Rename one")
        return self


def parse_properties(text: str, source: str) -> list[Property]:
    """The `[[property]]` tables. The whole file is checked."""
    return parse_settings(text, PropertyFile, source).property


def turn_contracts(left: float, centre: float, right: float) -> str:
    """The default properties. The probe says "left curve" up to `left`, and "right curve" from `right`."""
    return f"""{output_range()}
# Wherever in the domain the linear probe says "left curve", v is left of straight ahead.
[[property]]
name = "left curve"
when = {{ output = "probe", at_most = {float(left)!r} }}
require = {{ below = {float(centre)!r} }}

[[property]]
name = "right curve"
when = {{ output = "probe", at_least = {float(right)!r} }}
require = {{ above = {float(centre)!r} }}
"""


def misleading_contracts(text: str) -> list[str]:
    """A warning for each turn contract that allows steering the other way, as those of 0.2.0 could."""
    warnings = []
    for contract in parse_properties(text, "properties.toml"):
        for sign, limit, _ in contract.require.sides():
            name, other = ("left curve", "right") if sign > 0 else ("right curve", "left")
            is_contract = contract.name == name and contract.require.output == "v"
            if is_contract and sign * (limit - STRAIGHT_AHEAD) > 0:
                warnings.append(
                    f"'{name}' lets v reach {limit:g}, which steers {other}. Train again, or set that limit "
                    f"to {STRAIGHT_AHEAD:g} in properties.toml and 'tune'."
                )
    return warnings


def output_range() -> str:
    """The start of a properties.toml, with Cheng and Yan's property that v lies in [0, 1]."""
    return """\
# What is proved of this model's head, for every point of the Flatten box. After editing, run
#   lapproof verify THIS_MODEL --out NEW_MODEL
# Limits are at_least, above, at_most and below. They apply to v unless `output = "probe"`.
version = 1

[[property]]
name = "v in [0, 1]"
require = { at_least = 0.0, at_most = 1.0 }
"""
