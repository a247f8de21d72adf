"""The text of a VNN-LIB file as a formula over linear inequalities, in exact arithmetic."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from lapproof.errors import InputError
from lapproof.offline_verify.spec.cancellation import checkpoint, with_checkpoints

MAX_DEPTH = 200
MAX_BITS = 20_000  # of any numerator or denominator

Expression: TypeAlias = "str | list[Expression]"
Variable = tuple[str, int]  # ("X", 3) is X_3
Term = dict[Variable, Fraction]

_ONE: Variable = ("", 0)  # holds a term's constant
_VARIABLE = re.compile(r"([XY])_(0|[1-9][0-9]{0,8})")
_NUMBER = re.compile(r"[+-]?([0-9]{1,1100}(\.[0-9]{0,1100})?|\.[0-9]{1,1100})([eE][+-]?0*[0-9]{1,3})?")
# Long pieces of text, which cut no comment and no word in two.
_WHOLE_LINES, _WHOLE_WORDS = re.compile(r"(?s).{1,65536}[^\r\n]*"), re.compile(r"(?s).{1,65536}[^\s()]*")
_OPPOSITE = {"<=": ">", "<": ">=", ">=": "<", ">": "<="}
_IGNORED = ("set-logic", "set-info", "set-option", "check-sat", "get-model", "exit")


class Inequality(NamedTuple):
    """The sum of `term` is at most `limit`, or below it if `strict`. No coefficient is zero."""

    term: Term
    limit: Fraction
    strict: bool


@dataclass(frozen=True)
class AllOf:
    parts: list[Formula]


@dataclass(frozen=True)
class AnyOf:
    parts: list[Formula]


Formula: TypeAlias = Inequality | AllOf | AnyOf
_ALWAYS, _NEVER = AllOf([]), Inequality({}, Fraction(-1), strict=False)


def parse_formula(text: str) -> tuple[set[Variable], AllOf]:
    """The declared variables and the conjunction of all assertions, with every `not` worked in."""
    reader, assertions = _Reader(), []
    for command in with_checkpoints(_expressions(text)):
        match command:
            case ["declare-const", str(name), "Real"] | ["declare-fun", str(name), [], "Real"]:
                reader.declare(name)
            case ["assert", claim]:
                assertions.append(reader.formula(claim, negated=False))
            case [str(word), *_] if word in _IGNORED:
                pass
            case _:
                raise InputError(
                    f"cannot read {_show(command)}. VNN-LIB 1.0 has (declare-const X_0 Real) and (assert ...)"
                )
    return set(reader.variables.values()), AllOf(_joined(AllOf, assertions))


def _tokens(text: str) -> Iterator[str]:
    for lines in _WHOLE_LINES.finditer(text):
        for words in with_checkpoints(_WHOLE_WORDS.finditer(re.sub(r";[^\r\n]*", "", lines[0]))):
            yield from words[0].replace("(", " ( ").replace(")", " ) ").split()


def _expressions(text: str) -> list[Expression]:
    stack: list[list[Expression]] = [[]]
    for token in _tokens(text):
        if token == "(":
            stack.append([])
            if len(stack) > MAX_DEPTH:
                raise InputError(
                    f"brackets nest more than {MAX_DEPTH} deep. Give `and` and `or` more arguments"
                )
        elif token != ")":
            stack[-1].append(token)
        elif len(stack) > 1:
            closed = stack.pop()
            stack[-1].append(closed)
        else:
            raise InputError(f"there is a `)` too many after {_show(stack[0][-1:])}. Remove it")
    if len(stack) > 1:
        raise InputError(f"{_show(stack[1])} is never closed. Add the `)`, or check that the file is whole")
    return stack[0]


def _show(expression: Expression) -> str:
    text = expression if isinstance(expression, str) else f"({' '.join(map(_show, expression[:8]))})"
    return text if len(text) <= 80 else text[:77] + "..."


def _joined(kind: type[AllOf | AnyOf], parts: list[Formula]) -> list[Formula]:
    return [inner for part in parts for inner in (part.parts if isinstance(part, kind) else [part])]


def _sum(first: Term, others: list[Term], subtract: bool) -> Term:
    total = dict(first)
    for term in others:
        checkpoint()
        for variable, value in term.items():
            signed = -value if subtract else value
            total[variable] = _bounded(total[variable] + signed) if variable in total else signed
    return total


def _bounded(value: Fraction) -> Fraction:
    if max(value.numerator.bit_length(), value.denominator.bit_length()) > MAX_BITS:
        raise InputError(f"a computed number needs more than {MAX_BITS} bits. Write its value instead")
    return value


def _product(left: Term, right: Term, whole: Expression) -> Term:
    if left.keys() != {_ONE}:
        left, right = right, left
    if left.keys() != {_ONE}:
        raise InputError(f"{_show(whole)} is not linear. Multiply variables by constants only")
    return {variable: _bounded(value * left[_ONE]) for variable, value in right.items()}


class _Reader:
    def __init__(self) -> None:
        self.variables: dict[str, Variable] = {}
        self.words: dict[str, Term] = {}  # each variable, and each number met so far

    def declare(self, name: str) -> None:
        found = _VARIABLE.fullmatch(name)
        if not found:
            raise InputError(f"declares {_show(name)}. Name inputs X_0, X_1, ... and outputs Y_0, Y_1, ...")
        self.variables[name] = (found[1], int(found[2]))
        self.words[name] = {self.variables[name]: Fraction(1)}

    def formula(self, expression: Expression, negated: bool) -> Formula:
        checkpoint()
        match expression:
            case ["<=" | "<" | ">=" | ">" | "=" as relation, *sides] if len(sides) >= 2:
                pairs = itertools.pairwise([self.term(side) for side in sides])
                relations = ("<=", ">=") if relation == "=" else (str(relation),)
                parts = [_compare(_OPPOSITE[r] if negated else r, *pair) for pair in pairs for r in relations]
                both = True
            case ["and" | "or" as word, *claims] if claims:
                parts, both = [self.formula(claim, negated) for claim in claims], word == "and"
            case ["not", claim]:
                return self.formula(claim, not negated)
            case "true" | "false":
                return _ALWAYS if (expression == "true") != negated else _NEVER
            case _:
                raise InputError(
                    f"cannot read {_show(expression)}. Use and, or, not, and <=, >=, <, >, = between terms"
                )
        kind = AllOf if both != negated else AnyOf
        return parts[0] if len(parts) == 1 else kind(_joined(kind, parts))

    def term(self, expression: Expression) -> Term:
        checkpoint()
        match expression:
            case str(word):
                if word not in self.words:
                    if not _NUMBER.fullmatch(word):
                        raise InputError(
                            f"{_show(word)} is no finite number or declared variable. Correct it"
                        )
                    self.words[word] = {_ONE: Fraction(word)}
                return self.words[word]
            case ["-", only]:
                return _sum({}, [self.term(only)], subtract=True)
            case ["+" | "-" as sign, first, *others]:
                return _sum(self.term(first), [self.term(other) for other in others], sign == "-")
            case ["*", first, *others]:
                product = self.term(first)
                for other in others:
                    product = _product(product, self.term(other), expression)
                return product
            case ["/", first, *others] if others:
                quotient = self.term(first)
                for divisor in map(self.term, others):
                    if divisor.keys() != {_ONE} or not divisor[_ONE]:
                        raise InputError(f"{_show(expression)} must divide by a constant other than zero")
                    quotient = _product({_ONE: 1 / divisor[_ONE]}, quotient, expression)
                return quotient
        raise InputError(f"cannot read the term {_show(expression)}. Use +, -, and * or / by constants")


def _compare(relation: str, left: Term, right: Term) -> Formula:
    small, large = (left, right) if relation[0] == "<" else (right, left)
    difference = _sum(small, [large], subtract=True)
    limit, strict = -difference.pop(_ONE, Fraction(0)), len(relation) == 1
    if term := {variable: value for variable, value in difference.items() if value}:
        return Inequality(term, limit, strict)
    return _ALWAYS if (limit > 0 if strict else limit >= 0) else _NEVER
