"""What a function reads besides its arguments, so that compiled code never goes stale.

The walk follows the names in the user's code: globals, cells, defaults, attributes and the items of
containers. An array in a global or a cell becomes a hidden argument. All else is watched, and a
call that finds it changed traces again.
"""

from __future__ import annotations

import builtins
import dis
import functools
import itertools
import operator
import random
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np

from tensmith_dialect.errors import CompileError
from tensmith_dialect.types import Array, element_of

from .arrays import Traced
from .escapes import settle
from .interception import RANDOM, unwrapped
from .places import is_users, package_of

_ATOMS = (bool, int, float, complex, str, bytes, type(None), np.generic, np.dtype, np.ufunc)
_BY_ANY_NAME = {"getattr", "hasattr", "vars", "__dict__"}


class Watch(NamedTuple):
    read: Callable[[], Any]
    value: Any
    name: str


@dataclass(frozen=True)
class _Names:
    globals: frozenset[str]
    attributes: frozenset[str]
    imports: frozenset[tuple[int, str]]  # with the number of leading dots
    compares_identity: bool  # by `id`, or by `is` with anything but a constant such as None


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> _Names:
    inner = [_names_in(x) for x in code.co_consts if isinstance(x, CodeType)]
    steps = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    read = {x.argval for x in steps if x.opname.endswith("_GLOBAL")}
    imports = {
        (steps[at - 2].argval, x.argval) for at, x in enumerate(steps) if x.opname == "IMPORT_NAME"
    }
    tests = ((x, y) for x, y in itertools.pairwise(steps) if y.opname == "IS_OP")
    compares = any(x.opname != "LOAD_CONST" or y.is_jump_target for x, y in tests)
    return _Names(
        frozenset(read).union(*(x.globals for x in inner)),
        frozenset(code.co_names).union(*(x.attributes for x in inner)),
        frozenset(imports).union(*(x.imports for x in inner)),
        "id" in read or compares or any(x.compares_identity for x in inner),
    )


def _imported_by(function: FunctionType) -> Iterator[str]:
    """The modules that its own import statements name."""
    package = str(function.__globals__.get("__package__"))
    for dots, name in sorted(_names_in(function.__code__).imports):
        yield f"{package.rsplit('.', dots - 1)[0]}.{name}".rstrip(".") if dots else name


def is_same(a: Any, b: Any) -> bool:
    """Equal numbers count as one, but for -0.0 and 0.0."""
    return a is b or (type(a) is type(b) and isinstance(a, _ATOMS) and repr(a) == repr(b))


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _variables_of(function: FunctionType) -> dict[str, Callable[[], Any]]:
    """What reads each of its cells, and each global that it names, but for built-in ones."""
    code, namespace = function.__code__, function.__globals__
    names = (
        x for x in sorted(_names_in(code).globals) if x in namespace or x not in vars(builtins)
    )
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    reads: dict[str, Callable[[], Any]] = {name: partial(namespace.get, name) for name in names}
    return reads | {name: partial(_content, cell) for name, cell in cells}


def _copy_of(f: FunctionType) -> FunctionType:
    """With globals and cells of its own."""
    closure = tuple(CellType(_content(cell)) for cell in f.__closure__ or ())
    copy = FunctionType(f.__code__, {**f.__globals__}, f.__name__, f.__defaults__, closure)
    copy.__kwdefaults__, copy.__dict__ = f.__kwdefaults__, f.__dict__
    return copy


def _is_hook(name: str, member: Any) -> bool:
    """Whether it is a method that Python calls without its name, as for an operator."""
    return name.startswith("__") and isinstance(member, FunctionType)


def _item(items: Any, at: int) -> Any:
    return items[at] if at < len(items) else None


def _state_of(x: Any) -> str | None:
    """Of a source of random numbers."""
    if isinstance(x, random.Random):
        return repr(x.getstate()) if type(x) is not random.SystemRandom else None
    if isinstance(x, np.random.Generator):
        return repr(x.bit_generator.state)
    if isinstance(x, np.random.RandomState):
        return repr(x.get_state(legacy=False))
    return None


class Captures:
    def __init__(self, function: Any, others: Iterable[Any], home: str) -> None:
        """`others` are the arguments that are not traced."""
        self.watches: list[Watch] = []
        self.arrays: list[Watch] = []  # the hidden arguments
        self.frozen: list[tuple[Array, bytes, str]] = []  # the arrays that are constants
        self.globals_read: list[tuple[dict[str, Any], str]] = []
        self.compares_identity = False
        self._home, self._seen = home, dict[int, Any]()
        self._attributes = {"__call__", "__wrapped__"}
        self._owners: list[tuple[Any, set[str], str]] = []  # with the attributes that were followed
        self._containers: list[tuple[Any, Collection[Any], str]] = []  # with the keys they had
        self._logs: list[Watch] = []  # the lengths of lists, and the members of sets
        self._imports: list[str] = []  # of the modules that the trace may be the first to load
        self._generators: list[tuple[Any, str | None]] = []
        # By function and variable: the position among `arrays`, or the function that it holds.
        self._hidden: dict[FunctionType, dict[str, int]] = {}
        self._callees: dict[FunctionType, dict[str, FunctionType]] = {}
        self._copies: list[Watch] = []  # of the variables in the functions that `bound` has made
        self._pending = deque([(function, "", True), *((x, "an argument", False) for x in others)])
        while self._pending:
            self._visit(*self._pending.popleft())
            for owner in self._owners if not self._pending else ():
                self._follow_attributes(*owner)

    def _watch(self, read: Callable[[], Any], name: str, is_variable: bool = False) -> Any:
        """A variable is one that a copy of its function can have another value in."""
        self.watches.append(Watch(read, value := unwrapped(read()), name))
        self._pending.append((value, name, is_variable))
        return value

    def _visit(self, x: Any, name: str, is_variable: bool) -> None:
        if isinstance(x, (Traced, *_ATOMS)):
            return
        if (key := id(x) + is_variable) in self._seen:
            return
        self._seen[key] = x
        if isinstance(x, np.ndarray):
            self.frozen.append((x, x.tobytes(), name))
        elif isinstance(x, FunctionType):
            self._visit_function(x, is_variable)
        elif isinstance(x, Mapping | list | deque):
            keys = dict.fromkeys(x) if isinstance(x, Mapping) else range(len(x))
            self._containers.append((x, keys, name))
            length = Watch(x.__len__, len(x), "")
            (self.watches if isinstance(x, Mapping) else self._logs).append(length)
            for at in keys:
                read = partial(x.get, at) if isinstance(x, Mapping) else partial(_item, x, at)
                self._watch(read, f"{name}[{at!r}]")
        elif isinstance(x, set):
            self._logs.append(Watch(partial(operator.eq, x, {*x}), True, ""))
        elif (state := _state_of(x)) is not None:
            self._generators.append((x, state))
        elif not isinstance(x, ModuleType) or is_users(vars(x), self._home):
            self._pending += ((part, name, False) for part in _parts_of(x))
            if self._is_open(x):
                self._owners.append((x, set(), name))
                if isinstance(own := getattr(x, "__dict__", None), Mapping):
                    self._containers.append((own, {*own}, f"an attribute of {name or 'self'}"))

    def _is_open(self, x: Any) -> bool:
        """Whether its attributes are followed. A library's object is taken as a record."""
        if not isinstance(x, type):
            return True
        return is_users(getattr(sys.modules.get(x.__module__), "__dict__", {}), self._home)

    def _visit_transformed(self, function: FunctionType, is_variable: bool) -> None:
        """What `grad` gives holds the user's function in a cell, and is copied along with that."""
        for name, read in _variables_of(function).items():
            if (x := read()) is vars(function)["__wrapped__"]:
                self._pending.append((x, name, is_variable))
                self._callees[function] = {name: x} if isinstance(x, FunctionType) else {}

    def _visit_function(self, function: FunctionType, is_variable: bool) -> None:
        if package_of(function.__globals__) == "tensmith" and "__wrapped__" in vars(function):
            self._visit_transformed(function, is_variable)
            return
        self._owners.append((function, set(), function.__name__))
        if not is_users(function.__globals__, self._home):
            return
        names = _names_in(function.__code__)
        self._attributes |= names.attributes
        self.compares_identity |= names.compares_identity
        self.globals_read += ((function.__globals__, name) for name in names.globals)
        for name, read in _variables_of(function).items():
            if is_variable and type(x := read()) is np.ndarray and element_of(x.dtype):
                self._hidden.setdefault(function, {})[name] = len(self.arrays)
                self.arrays.append(Watch(read, x, name))
            elif isinstance(x := self._watch(read, name, is_variable), FunctionType):
                self._callees.setdefault(function, {})[name] = x
        for name in _imported_by(function):
            if name in sys.modules:
                self._pending.append((sys.modules[name], name, False))
            else:
                self._imports.append(name)
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        self._pending += ((x, f"a default of {function.__name__}", False) for x in defaults)
        if "random" in names.attributes:  # their owners are the modules' own generators
            self._pending += ((x, "", False) for x in (np.random.random, random.random))

    def _follow_attributes(self, x: Any, followed: set[str], name: str) -> None:
        own, kinds = getattr(x, "__dict__", {}), type(x).__mro__[:-1]
        inherited = {key: member for kind in kinds for key, member in vars(kind).items()}
        slots = {key for key, member in inherited.items() if type(member) is MemberDescriptorType}
        slots = slots - {"__dict__", "__weakref__"} if "__slots__" in inherited else set()
        wanted = self._attributes | {key for key, member in own.items() if _is_hook(key, member)}
        if not self._attributes.isdisjoint(_BY_ANY_NAME) and not isinstance(x, ModuleType):
            wanted |= {key for key in (*own, *slots) if not key.startswith("_")}
            if type(own) is dict and "__dict__" not in followed:  # one that it lacks may come
                followed.add("__dict__")
                self.watches.append(Watch(own.__len__, len(own), ""))
        for key in sorted({*own, *inherited} & wanted - followed):
            followed.add(key)
            if key in own or key in slots:
                read = partial(own.get, key) if key in own else partial(getattr, x, key, None)
                self._watch(read, f"{name}.{key}")
                self.globals_read += [(own, key)] * isinstance(x, ModuleType)
            elif type(own) is dict:  # one of its own would hide that of its class
                self.watches.append(Watch(partial(own.get, key), None, ""))

    def bound(self, function: Any, stand_ins: Sequence[Traced]) -> Any:
        """The function with stand-ins for its hidden arguments. It is a copy, as are the functions
        through which it reads them, since other threads may call the originals."""
        needy = {*self._hidden}
        while more := {f for f, x in self._callees.items() if needy & {*x.values()}} - needy:
            needy |= more
        copies = {f: _copy_of(f) for f in needy}
        for f, copy in copies.items():
            new: dict[str, Any] = {n: stand_ins[at] for n, at in self._hidden.get(f, {}).items()}
            new |= {n: copies[x] for n, x in self._callees.get(f, {}).items() if x in copies}
            for name, cell in zip(f.__code__.co_freevars, copy.__closure__ or (), strict=True):
                cell.cell_contents = new.pop(name, cell.cell_contents)
            copy.__globals__.update(new)
            self._copies += (Watch(x, x(), name) for name, x in _variables_of(copy).items())
        return copies.get(function, function) if isinstance(function, FunctionType) else function

    def check_unchanged(self) -> None:
        """After the trace. A list may have grown, as a log does. Where a cache has been filled or a
        module loaded, the next call traces again, and watches what is in it."""
        changed = [name for array, bytes_, name in self.frozen if array.tobytes() != bytes_]
        for read, value, name in (*self.watches, *self.arrays, *self._copies):
            if name and not is_same(unwrapped(read()), unwrapped(value)):
                changed.append(name)
        if changed:
            raise CompileError(
                f"the function changes {changed[0]}, which compiled code would not do again: "
                "return the new value, or write to an array that is an argument"
            )
        if any(_state_of(x) != state for x, state in self._generators):
            raise CompileError(RANDOM)
        for container, keys, name in self._containers:
            settle(container, keys, name)
        self.watches += (x for x in self._logs if x.read() == x.value)
        for name in self._imports:
            if name in sys.modules and is_users(vars(sys.modules[name]), self._home):
                self.watches.append(Watch(partial(sys.modules.get, name), None, ""))


def _parts_of(x: Any) -> Iterator[Any]:
    """Those that cannot be replaced."""
    if isinstance(x, tuple):
        yield from x
    elif isinstance(x, MethodType):
        yield from (x.__func__, x.__self__)
    elif isinstance(x, BuiltinMethodType):
        yield x.__self__
    elif isinstance(x, partial):
        yield from (x.func, x.args, x.keywords)
    elif isinstance(x, property | functools.cached_property | staticmethod | classmethod):
        yield from (getattr(x, name, None) for name in ("fget", "func", "__func__"))
    yield from x.__mro__[1:] if isinstance(x, type) else [type(x)]
