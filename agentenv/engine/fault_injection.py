"""Fault injection: the option `surprises`, by which a seed makes some steps slow or fail."""

from collections.abc import Mapping
from typing import Any

from agentenv._host import config
from agentenv.engine.family import HookedFamily
from agentenv.engine.seeds import KeyedRandom
from agentenv.errors import ArgumentError, ArgumentTypeError

SURPRISES = ("slow", "failure", "http_error", "pop_up")


def check_surprises(name: str, value: Any) -> Mapping[str, float]:
    rates = config.table(name, {} if value is None else value, SURPRISES)
    for kind, rate in rates.items():
        if config.finite(f"the rate of {kind}", rate) < 0:
            raise ArgumentError(f"The rate of {kind} must be from 0 to 1, not {rate}")
    if round(sum(rates.values()), 9) > 1:
        raise ArgumentError("The rates of surprises add up to more than 1")
    return {kind: float(rates[kind]) for kind in SURPRISES if kind in rates}


def check_family_has(family: HookedFamily, rates: Mapping[str, float]) -> None:
    for kind in rates:
        if kind not in family.surprises:
            have = ", ".join(family.surprises) or "none"
            raise ArgumentTypeError(f"This env has no surprise {kind!r}. It has {have}.")


def inject_fault(
    family: HookedFamily, rates: Mapping[str, float], seed: int, step: int, line: Any
) -> Any:
    """An encoded action, perhaps with one fault. Forks of an episode meet the same ones."""
    # `submit` is how an episode is made to end with its grade.
    if not isinstance(line, str) or line.strip('"\n ') == "submit":
        return line
    random = KeyedRandom(seed, step)
    draw = random.uniform()
    for kind, rate in rates.items():
        if (draw := draw - rate) < 0:
            return family.inject(kind, line, random.uniform())
    return line
