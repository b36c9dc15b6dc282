"""Our `dataclass` makes classes that behave as the standard one's do."""

import copy
import dataclasses
import inspect
from dataclasses import KW_ONLY, field

import pytest

from tensmith_dialect.support.records import dataclass

OPTIONS = [
    {},
    {"eq": False},
    {"slots": True},
    {"frozen": True},
    {"frozen": True, "eq": False},
    {"frozen": True, "slots": True},
    {"frozen": True, "kw_only": True},
]


def outcome(action):
    try:
        return action()
    except Exception as error:
        return type(error), str(error)


def behaviour(of_base, of_derived, options):
    seen = []

    @of_base(**options)
    class Base:
        a: int
        b: tuple = field(default_factory=tuple)
        hidden: int = field(default=7, compare=False, repr=False)

        def __post_init__(self):
            seen.append(self.a)

    @of_derived(**options)
    class Derived(Base):
        _: KW_ONLY
        c: str = "c"
        made: int = field(default_factory=int, init=False)

    for cls in Base, Derived:
        x, same, other = cls(a=1), cls(a=1, hidden=8), cls(a=1, b=(2,))
        parameters = inspect.signature(cls).parameters.values()
        yield [(each.name, each.kind, each.default is each.empty) for each in parameters]
        yield repr(other), x == same, x == other, x == Base(a=1), x == 1, cls.__match_args__
        yield outcome(lambda x=x, same=same: hash(x) == hash(same) == hash((1, ())))
        yield dataclasses.astuple(dataclasses.replace(same, a=3)), repr(copy.deepcopy(other))
        yield outcome(cls), outcome(lambda cls=cls: repr(cls(1, (), 2, "d")))
        yield outcome(lambda x=x: setattr(x, "a", 5)), outcome(lambda x=x: delattr(x, "b"))
    yield seen


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_it_behaves_as_the_standard_one_and_mixes_with_it(options):
    standard = dataclasses.dataclass
    wanted = [*behaviour(standard, standard, options)]
    for pair in (dataclass, dataclass), (dataclass, standard), (standard, dataclass):
        assert [*behaviour(*pair, options)] == wanted


def test_a_classs_own_methods_stay():
    @dataclass(frozen=True)
    class Caseless:
        text: str

        def __eq__(self, other):
            return self.text.lower() == other.text.lower()

        def __hash__(self):
            return len(self.text)

        def __repr__(self):
            return self.text

    assert {Caseless("Ab"): 1}[Caseless("aB")] == 1
    assert repr(Caseless("Ab")) == "Ab"


def test_a_plain_subclass_of_a_frozen_class_has_attributes_of_its_own():
    @dataclass(frozen=True)
    class Base:
        a: int

    x = type("Plain", (Base,), {})(1)
    x.b = 2
    assert (x.a, x.b) == (1, 2)
    with pytest.raises(dataclasses.FrozenInstanceError):
        x.a = 2
