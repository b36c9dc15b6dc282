"""Fourier transforms beyond the op table: each way to run one, its accuracy, and what fuses."""

import mpmath
import numpy as np
import pytest

import tensmith
from tensmith.audit.check import check
from tensmith.audit.verdicts import Claim
from tensmith.capsules import Numerics
from tensmith.options import Options
from tensmith_dialect.ops import DEFINITIONS
from tensmith_dialect.ops.routines.fourier_factors import roots
from tensmith_dialect.types import TensorType, element_of
from tests.ops.complex_cases import random_complex
from tests.support.bits import assert_same_bits
from tests.support.programs import launches, module_of


def signal(kind, *shape):
    x = random_complex(*shape)
    return np.ascontiguousarray(x.real) if kind == "rfft" else x


def spelled(x):
    return str(TensorType(x.shape, element_of(x.dtype)))[len("tensor<") : -1]


def transform(kind, x, axis=-1, n=None, **options):
    """The program, and what NumPy gives in f64."""
    expected = getattr(np.fft, kind)(x.astype(np.result_type(x, np.float64)), n, axis)
    attributes = (
        f"axis = {axis}" + (f", n = {n}" if n else "") + ", inverse = true" * (kind == "ifft")
    )
    body = f"%y = graph.{kind.replace('ifft', 'fft')} %x {{{attributes}}}; return %y"
    result = spelled(getattr(np.fft, kind)(x, n, axis))
    return tensmith.compile(module_of(body, result, x=spelled(x)), **options), expected


def relative_error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def test_roots_are_right_to_the_last_place():
    powers, n = range(0, 100003, 997), 100003
    with mpmath.workprec(100):
        exact = [mpmath.expjpi(mpmath.mpf(-2 * k) / n) for k in powers]
        assert (
            max(abs(a - complex(b)) for a, b in zip(exact, roots(powers, n), strict=True)) < 1.2e-16
        )
    assert roots(range(4), 4).tolist() == [1, -1j, -1, 1j]


def test_a_transform_of_400_errs_by_about_one_rounding(device):
    x = signal("fft", 3, 400)
    program, expected = transform("fft", x, device=device)
    assert relative_error(program(x), expected) < 1.3e-7


@pytest.mark.parametrize(
    ("kind", "shape", "axis", "n", "count"),
    [
        ("rfft", (2, 74), -1, None, 1),  # Bluestein's method in one kernel
        ("ifft", (2**17,), 0, None, 2),  # four steps, with twiddles from two tables
        ("rfft", (3**8, 2), 0, None, 3),
        ("irfft", (2, 5001), -1, None, 2),
        ("irfft", (1100,), 0, 2053, 6),  # Bluestein's method around long transforms
    ],
)
def test_long_and_prime_lengths(kind, shape, axis, n, count):
    x = signal(kind, *shape)
    program, expected = transform(kind, x, axis, n)
    assert relative_error(program(x), expected) < 3e-7
    assert launches(program) == count


def test_every_layout_and_device_gives_the_same_bits():
    """Vectors run along one row, across many, and across columns."""
    x = signal("rfft", 150, 120)
    many = transform("rfft", x)[0](x)
    assert_same_bits(transform("rfft", x[7])[0](x[7]), many[7])
    assert_same_bits(transform("rfft", x.T, axis=0)[0](x.T).T, many)
    assert_same_bits(transform("rfft", x[:11], device="cuda-sim")[0](x[:11]), many[:11])


def test_a_spectrogram_is_one_launch():
    body = """%frames = graph.frame %x {size = 400, step = 160}; %w = graph.mul %frames, %window
        %z = graph.rfft %w; %y = graph.abs %z; return %y"""
    module = module_of(body, "2x[(T-400) floordiv 160+1]x201xf32", x="2x[T]xf32", window="400xf32")
    x, window = signal("rfft", 2, 4000), np.hanning(400).astype(np.float32)
    program = tensmith.compile(module, constants={"window": window})
    frames = np.lib.stride_tricks.sliding_window_view(x, 400, -1)[:, ::160]
    assert relative_error(program(x), np.abs(np.fft.rfft(frames * window.astype("d")))) < 2e-7
    assert launches(program) == 1


def test_a_symbolic_length_is_planned_at_the_call():
    body = '%z = graph.rfft %x {norm = "ortho"}; return %z'
    module = module_of(body, "[B]x[N floordiv 2+1]xcomplex<f32>", x="[B]x[N]xf32")
    program = tensmith.compile(module)
    for n in (*range(1, 50), 210, 1009, 4096, 7**5, 10007):
        x = signal("rfft", 3, n)
        assert relative_error(program(x), np.fft.rfft(x.astype("d"), norm="ortho")) < 4e-7, n
    for n in (6, 16, 37, 255):  # bundles of rows, and the last one partial
        x = signal("rfft", 75, n)
        assert_same_bits(program(x), np.concatenate([program(row[None]) for row in x]))
    assert program(np.zeros((0, 5), "f")).shape == (0, 3)
    with pytest.raises(tensmith.InputError, match="at least one point"):
        program(np.zeros((3, 0), "f"))
    on_gpu = tensmith.compile(module, device="cuda-sim")
    x = signal("rfft", 2, 13)
    assert_same_bits(on_gpu(x)[1:], program(x[1:]))


def test_a_length_whose_tables_would_not_fit_is_refused():
    type = f"{2**40 + 15}xcomplex<f32>"
    with pytest.raises(tensmith.CompileError, match="a symbolic one has no limit"):
        tensmith.compile(module_of("%y = graph.fft %x; return %y", type, x=type))


def test_check_keeps_a_length_symbolic():
    body = '%y = graph.irfft %x {axis = 0, n = "N+3"}; return %y'
    module = module_of(body, "[N+3]x2xf64", x="[N]x2xcomplex<f64>")
    x = random_complex(19, 2, dtype=np.complex128)
    assert check(module, Options(), "cpu", {"x": x}).failure is None


def test_the_bound_refuses_twiddles_from_f32_angles():
    x, k = signal("fft", 400), np.arange(400, dtype=np.float32)
    sloppy = (np.exp(np.outer(k, k) * np.float32(-2 * np.pi / 400) * 1j) @ x).astype(x.dtype)
    fft, expected = DEFINITIONS["graph.fft"], np.fft.fft(x.astype("D")).astype(x.dtype)
    claim = Claim(fft, fft.normalize({}), Numerics("stages"))
    assert claim.judge([x], np.fft.fft(x), expected).holds
    assert not claim.judge([x], sloppy, expected).holds
