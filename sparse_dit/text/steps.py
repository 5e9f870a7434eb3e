"""Reads the settings that name steps: a count, a share of a run, or a list."""

import math
import re
from decimal import Decimal
from typing import Any

from sparse_dit.text import parsing
from sparse_dit.text.errors import InputError


def parse_steps(key: str, value: Any) -> int | str:
    """A count as an int, and a share as a percentage such as "20%"."""
    expected = "a whole number of steps, or a share of them such as 20%"
    number = parsing.parse_number(key, value, expected)
    if number == 0:
        return 0
    if 0 < number < 1 or (number == 1 and parsing.is_percentage(value)):
        return f"{(number * 100).normalize():f}%"
    if number == 1 and "." in str(value):
        raise InputError(f"{key}: {parsing.shown(value)} is ambiguous; write 1 for one step or 100% for all of them")
    if number < 0 or number != number.to_integral_value() or parsing.is_percentage(value):
        raise InputError(f"{key} must be {expected}, got {parsing.shown(value)}")
    return int(number)


def parse_skipped_steps(key: str, value: Any) -> int | str | tuple[int, ...]:
    """A count, a share below 100%, or the steps listed."""
    is_list = isinstance(value, str) and re.search(r"\d[-,;\s\N{EN DASH}]+\d|[\[(]", value)
    if is_list and re.fullmatch(r"0,\d+", value.strip()):
        raise InputError(f"{key}: step 0 is never skipped; for a share, write {value.strip().replace(',', '.')}")
    if is_list or isinstance(value, (list, tuple, set, frozenset, range)):
        try:
            return parsing.parse_layers(key, [value] if is_list else value)
        except InputError:
            raise InputError(
                f"{key} must be a count of steps, a share such as 50%, or a list such as 12,14-16,-2 whose ranges "
                f"rise; got {parsing.shown(value)}"
            ) from None
    if (steps := parse_steps(key, value)) == "100%":
        raise InputError(f"{key} must be below 100%: a forecast needs computed steps to go on")
    return steps


def step_count(steps: int | str, total: int) -> int:
    if isinstance(steps, int):
        return steps
    # Rounded first, so that a share computed in floats, such as 0.1 + 0.2, does not gain a step.
    return math.ceil(round(Decimal(steps.removesuffix("%")) * total / 100, 9))
