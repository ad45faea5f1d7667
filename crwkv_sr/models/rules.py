"""Checking one section of an option file. Errors name a key as `--force_yml` spells it: `train:optim_g:lr`."""

import copy
import difflib
import inspect
import math
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from ..errors import InputError

Options = dict[str, Any]

REQUIRED = object()
EXPONENT_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")  # YAML 1.1 reads most of these as text
_KEY = r"""['"](\w+)['"]"""
# opt['a']['b'], opt['a'].get('b') and 'a' in opt
_LOOKUP = re.compile(r"""(?:opt|kwargs)\w*(?:(?:\[|\.get\(|\.pop\()['"]\w+['"]\]?)+|['"]\w+['"] in \S*opt""")


@dataclass(frozen=True)
class Rule:
    """What a value must be, in words and as a test. An absent or null value takes the default."""

    expects: str
    accepts: Callable[[Any], bool]
    default: Any = None
    convert: Callable[[Any], Any] = lambda value: value

    def apply(self, value: Any, where: str) -> Any:
        if value is None:
            if self.default is REQUIRED:
                raise InputError(f"{where} is missing: it must be {self.expects}")
            return copy.copy(self.default)
        if not self.accepts(value):
            found = f"the text {value!r}" if isinstance(value, str) else repr(value)
            raise InputError(f"{where} must be {self.expects}, not {found}")
        return self.convert(value)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and -math.inf < value < math.inf


def whole(minimum: int, default: Any = None, *, below: int = 2**31) -> Rule:
    expects = f"a whole number from {minimum} to {below - 1}"
    return Rule(expects, lambda v: is_number(v) and v % 1 == 0 and minimum <= v < below, default, int)


def number(default: Any = None, *, below: float = math.inf) -> Rule:
    expects = "a number of at least 0" + (f" and under {below}" if below < math.inf else "")
    return Rule(expects, lambda v: is_number(v) and 0 <= v < below, default)


def flag(default: bool) -> Rule:
    return Rule("true or false", lambda v: isinstance(v, int) and v in (0, 1), default, bool)


def text(default: Any = None) -> Rule:
    return Rule("text", lambda v: isinstance(v, str) and "\0" not in v, default)


def file_name(default: Any = None) -> Rule:
    """Text that becomes part of a path, and so must not lead out of its folder."""
    plain = re.compile(r"(?!\.)[^/\\\0-\x1f]{1,128}")
    expects = "a plain name of up to 128 characters, with no slash and no leading dot"
    return Rule(expects, lambda v: isinstance(v, str) and bool(plain.fullmatch(v)), default)


def one_of(*choices: Any, default: Any = None) -> Rule:
    return Rule(f"one of {', '.join(str(choice).lower() for choice in choices)}", lambda v: v in choices, default)


def section(default: Any = None) -> Rule:
    return Rule("a section of keys", lambda v: isinstance(v, dict), default)


def suggest(name: object, known: Iterable[str]) -> str:
    """The end of a message that refuses `name`."""
    names = {valid.lower(): valid for valid in sorted(known)}
    nearest = difflib.get_close_matches(str(name).lower(), names, n=1, cutoff=0.5)
    return f"did you mean {names[nearest[0]]}?" if nearest else f"the choices are {', '.join(names.values())}"


def check_section(values: Options, where: str, rules: Mapping[str, Rule], others: Collection[str] = ()) -> None:
    """Refuse keys outside `rules` and `others`, check the values, and fill in the defaults. `where` ends in a colon."""
    for key in values:
        if key not in rules and key not in others:
            raise InputError(f"{where}{key} is not an option; {suggest(key, [*rules, *others])}")
    for key, rule in rules.items():
        values[key] = rule.apply(values.get(key), where + key)


def entries(registry: Any) -> dict[str, Any]:
    return dict(iter(registry))


def look_up(name: Any, where: str, known: Mapping[str, Any]) -> Any:
    """What `name` stands for. BasicSR registers some names with a suffix that option files leave out."""
    for candidate in (text(REQUIRED).apply(name, where), f"{name}_basicsr"):
        if candidate in known:
            return known[candidate]
    raise InputError(f"{where}: {name} is not known; {suggest(name, known)}")


def check_call(
    values: Options, where: str, known: Mapping[str, Any], *, given: Collection[str] = (), others: Collection[str] = ()
) -> None:
    """Check a section that holds a `type` and its arguments. `given` are the arguments that the caller supplies.

    `**kwargs` in a function is taken to swallow typos; in a class, to go to its bases.
    """
    if "type" not in values:
        raise InputError(f"{where}type is missing, or {where[:-1]} is misspelt")
    target: Any = look_up(values["type"], f"{where}type", known)
    parameters = inspect.signature(target).parameters
    named = {key: p for key, p in parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    if len(named) < len(parameters) and hasattr(target, "__mro__"):
        others = [*others, *keys_read_by(target)]
        others += [key for base in target.__mro__[:-1] for key in inspect.signature(base).parameters]
    check_section(values, where, {}, {"type", *named, *others} - {*given, "self", "args", "kwargs"})
    for key, parameter in named.items():
        if key not in values and key not in given and parameter.default is parameter.empty:
            raise InputError(f"{where}{key} is missing")
        if isinstance(parameter.default, bool):
            flag(False).apply(values.get(key), where + key)
        elif is_number(parameter.default):
            Rule("a number", lambda v: not isinstance(v, str | dict)).apply(values.get(key), where + key)


@cache
def keys_read_by(cls: type) -> frozenset[str]:
    """The option keys that the source of a class looks up. BasicSR's classes, and other plugins', declare none."""
    keys = set()
    for base in cls.__mro__:
        if not base.__module__.startswith(("crwkv_sr.", "torch.")):
            with suppress(OSError, TypeError):  # a built-in class has no source
                for lookup in _LOOKUP.findall(inspect.getsource(sys.modules[base.__module__])):
                    keys.update(re.findall(_KEY, lookup))
    return frozenset(keys)


def with_numbers(value: Any) -> Any:
    """`value` with text such as '1e-4', which BasicSR's own reader leaves, turned into numbers."""
    if isinstance(value, dict):
        return {key: with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_numbers(item) for item in value]
    return float(value) if isinstance(value, str) and EXPONENT_NUMBER.match(value) else value


@contextmanager
def blamed_on(where: str) -> Iterator[None]:
    """Report a constructor's complaint about its arguments as a fault in the section that gave them."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AssertionError, RuntimeError, OSError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{where}: {reason}") from error
