"""Random integer expressions as trees, whose value plain Python gives."""

import operator

from hypothesis import strategies as st

from tensmith_dialect import sizes

# (on numbers, on sizes)
OPERATORS = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "min": (min, sizes.minimum),
    "max": (max, sizes.maximum),
}
DIVISIONS = {
    "floordiv": (operator.floordiv, sizes.floordiv),
    "mod": (operator.mod, operator.mod),
    "ceildiv": (lambda a, b: -(-a // b), sizes.ceildiv),
}
_EVERY = OPERATORS | DIVISIONS


def trees(names, divisors=(), max_leaves=8):
    """A divisor is a positive number, or one of `divisors`, which the caller keeps positive."""
    divisor = st.sampled_from([1, 2, 3, 4, 6, 8, 12, *divisors])
    return st.recursive(
        st.sampled_from(names) | st.integers(-6, 12),
        lambda tree: (
            st.tuples(st.sampled_from(list(OPERATORS)), tree, tree)
            | st.tuples(st.sampled_from(list(DIVISIONS)), tree, divisor)
        ),
        max_leaves=max_leaves,
    )


def value_of(tree, values):
    if isinstance(tree, tuple):
        return _EVERY[tree[0]][0](value_of(tree[1], values), value_of(tree[2], values))
    return values[tree] if isinstance(tree, str) else tree


def size_of(tree):
    if isinstance(tree, tuple):
        return _EVERY[tree[0]][1](size_of(tree[1]), size_of(tree[2]))
    return sizes.symbol(tree) if isinstance(tree, str) else tree
