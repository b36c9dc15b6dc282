"""Comparing arrays bit for bit."""

import numpy as np


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def assert_none(wrong, actual, expected, label=""):
    """Fails with the first element that is `wrong`."""
    if wrong.any():
        at = tuple(int(position) for position in np.argwhere(wrong)[0])
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} elements are wrong. "
            f"At {at}: got {actual[at]!r}, expected {expected[at]!r}\n{label}"
        )


def differing_bits(actual, expected, label=""):
    """Where two arrays of one type differ. All NaNs count as one."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), label
    if actual.dtype.kind == "c":
        return differing_bits(actual.real, expected.real) | differing_bits(
            actual.imag, expected.imag
        )
    unsigned = f"u{actual.itemsize}"
    both_nan = (actual != actual) & (expected != expected)
    return np.asarray((actual.view(unsigned) != expected.view(unsigned)) & ~both_nan)


def assert_same_bits(actual, expected, label=""):
    """For one array, or a tuple of them."""
    for got, wanted in zip(as_tuple(actual), as_tuple(expected), strict=True):
        assert_none(differing_bits(got, wanted, label), got, wanted, label)
