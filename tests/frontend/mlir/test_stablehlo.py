"""What JAX lowers and exports, against what XLA makes of it."""

import numpy as np
import pytest

import tensmith

jax = pytest.importorskip("jax")

from tests.frontend.mlir import programs  # noqa: E402
from tests.frontend.mlir.programs import PROGRAMS, floats  # noqa: E402

jnp, lax = jax.numpy, jax.lax


def lowered(function, *arguments):
    return jax.jit(function, keep_unused=True).lower(*arguments)


def parsed(function, *arguments):
    return tensmith.parse(lowered(function, *arguments).as_text())


def exported(function, shapes, *examples):
    return jax.export.export(jax.jit(function))(*jax.export.symbolic_args_specs(examples, shapes))


def assert_agrees(program, function, *arguments):
    expected = map(np.asarray, jax.tree.leaves(jax.jit(function)(*arguments)))
    for got, wanted in zip(jax.tree.leaves(program(*arguments)), expected, strict=True):
        if wanted.dtype.kind in "fc":
            scale = min(np.abs(wanted[np.isfinite(wanted)]).max(initial=0), 1)
            np.testing.assert_allclose(got, wanted, 1e-4, 1e-5 * scale, strict=True)
        else:
            np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_what_xla_does(name):
    function, *arguments = PROGRAMS[name]
    assert_agrees(tensmith.compile(parsed(function, *arguments)), function, *arguments)


def test_every_form_of_a_program_is_taken(tmp_path):
    def function(x, scale):
        return lax.top_k(lax.erf(x) * scale, 2)[0]

    x, scale = floats(3, 4), np.float32(2)
    low, export = lowered(function, x, scale), jax.export.export(jax.jit(function))(x, scale)
    code = export.mlir_module_serialized
    (path := tmp_path / "f.mlirbc").write_bytes(code)
    texts = low.as_text(), low.as_text(debug_info=True), export.mlir_module(), code
    for source in (*map(tensmith.parse, texts), low, export, code, path):
        module = source if isinstance(source, tensmith.Module) else tensmith.load(source)
        assert "graph.top_k" in str(module)
        inputs = dict(zip((port.name for port in module.entry.inputs), (x, scale), strict=True))
        np.testing.assert_allclose(tensmith.interpret(module, inputs), function(x, scale), 1e-6)
    assert [port.name for port in tensmith.load(low).entry.inputs] == ["x", "scale"]
    with pytest.raises(tensmith.CompileError, match="MLIR cannot read"):
        tensmith.parse(code[:-40])


def test_errors_point_into_the_text_or_at_the_python_line():
    low = lowered(lambda x: lax.linalg.cholesky(x), floats(3, 3))
    with pytest.raises(tensmith.CompileError, match="the custom call @lapack_spotrf") as caught:
        tensmith.load(low)
    assert caught.value.location.file == __file__
    with pytest.raises(tensmith.CompileError) as caught:
        tensmith.parse(low.as_text())
    assert "stablehlo.custom_call @lapack_spotrf" in caught.value.location.source
    assert "@lapack_spotrf" in caught.value.location.excerpt()
    with pytest.raises(tensmith.CompileError, match=r"<string>:\d+:\d+: .*stablehlo\.transpos'"):
        tensmith.parse(low.as_text().replace("stablehlo.transpose", "stablehlo.transpos"))


@pytest.mark.parametrize("side", [True, False])
def test_factors_and_solves_of_an_export_for_another_platform(side):
    def function(a, b):
        factor = lax.linalg.cholesky(a @ a.mT + jnp.eye(4))
        solve = lax.linalg.triangular_solve
        return factor, [solve(factor, b, left_side=side, lower=True, transpose_a=x) for x in (0, 1)]

    arguments = floats(2, 4, 4), floats(2, 4, 4)
    export = jax.export.export(jax.jit(function), platforms=["tpu"])(*arguments)
    module = tensmith.load(export)
    names = [port.name for port in module.entry.inputs]
    assert_agrees(
        lambda *given: tensmith.interpret(module, dict(zip(names, given, strict=True))),
        *(function, *arguments),
    )


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (programs.layer_norm, "layer_norm"),
        (lambda x: programs.flax_layer_norm(x, x[0, 0]), "layer_norm"),
        (programs.rms_norm, "rms_norm"),
        (jax.nn.gelu, "gelu"),
        (jax.nn.log_softmax, "log_softmax"),
        (lambda x: x.argmax(1), 'reduce %arg0 {kind = "argmax"'),
        (lambda x: x.cumsum(1), "scan"),
        (jnp.argsort, "sort"),
        (lambda x: programs.pooled(x[None]), "max_pool"),
    ],
)
@pytest.mark.parametrize("batch", [1, 2])
def test_what_jax_spells_out_is_recognized(function, op, batch):
    assert f"graph.{op}" in str(parsed(function, floats(batch, 5, 8)))


def test_a_variance_about_another_mean_is_no_layer_norm():
    def function(x):
        return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, ddof=1, keepdims=True) + 1e-5)

    assert "norm" not in str(parsed(function, floats(2, 5, 8)))


@pytest.mark.parametrize("key_heads", [4, 2])
def test_attention_stores_no_probabilities(key_heads):
    q, (k, v) = floats(1, 40, 4, 16), floats(2, 1, 40, key_heads, 16)
    module = parsed(jax.nn.dot_product_attention, q, k, v)
    assert "graph.attend" in str(tensmith.run_passes(module, "online-softmax"))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: lax.scan(lambda h, row: (h / 2 + row,) * 2, x[0], x)[1],
        lambda x, n: lax.fori_loop(1, 50, lambda i, y: y.at[i].add(y[i - 1]), x),
        lambda x, n: lax.fori_loop(0, n, lambda i, y: y * y + i, x),
    ],
)
def test_a_counted_loop_runs_in_a_kernel_without_clamps(function):
    arguments = floats(50, 4) / 99, np.int32(3)
    module = parsed(function, *arguments)
    assert not any(f"graph.{name}" in str(module) for name in ("while", "min", "select"))
    program = tensmith.compile(module)
    assert "the loop runs inside one kernel" in str(program.plan["rewrites"])
    assert_agrees(program, function, *arguments)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: jax.nn.softmax(x @ y.T) @ y + programs.layer_norm(x),
        lambda x, y: (jnp.concatenate([x, y])[::2], jnp.arange(2 * x.shape[0]), x.reshape(-1, 2)),
        lambda x, y: (lax.scan(lambda h, row: (h / 2 + row, h), y[0], x), y.cumsum(0)),
        lambda x, y: (x[jnp.argsort(x[:, 0])], y.argmax(0), y.at[1].add(1)),
        lambda x, y: (
            programs.pooled(programs.conv(x[None, ..., None], jnp.ones((3, 3, 1, 2)), 2)) + y[0, 0]
        ),
    ],
    ids=["attention", "views", "scan", "indexing", "windows"],
)
def test_one_program_takes_all_symbolic_sizes(function):
    export = exported(function, ("a, 4", "b, 4"), floats(3, 4), floats(5, 4))
    # A module that has lost its source can have no variants.
    program = tensmith.compile(tensmith.parse(str(tensmith.load(export))))
    for a, b in (3, 5), (1, 2), (8, 1):
        assert_agrees(program, function, floats(a, 4), floats(b, 4))


def test_a_shape_assertion_refuses_the_call():
    program = tensmith.compile(exported(lambda x: x.reshape(2, -1), ("2*n",), floats(4)))
    assert program(floats(6)).shape == (2, 3)
    for length, message in (5, "Division had remainder"), (0, "Expected value >= 1"):
        with pytest.raises(tensmith.InputError, match=message):
            program(floats(length))


def test_batch_norm_and_its_gradient():
    text = """
!x = tensor<4x3x5xf32>
!v = tensor<3xf32>
func.func @main(%x: !x, %scale: !v, %offset: !v, %dy: !x) -> (!x, !x, !v, !v) {
  %y:3 = "stablehlo.batch_norm_training"(%x, %scale, %offset) HOW : (!x, !v, !v) -> (!x, !v, !v)
  %d:3 = "stablehlo.batch_norm_grad"(%x, %scale, %y#1, %y#2, %dy) HOW
      : (!x, !v, !v, !v, !x) -> (!x, !v, !v)
  return %y#0, %d#0, %d#1, %d#2 : !x, !x, !v, !v
}""".replace("HOW", "{epsilon = 0.25 : f32, feature_index = 1 : i64}")

    def normalized(x, scale, offset):
        return jax.nn.standardize(x, (0, 2), epsilon=0.25) * scale[:, None] + offset[:, None]

    def both(x, scale, offset, dy):
        y, backwards = jax.vjp(normalized, x, scale, offset)
        return y, backwards(dy)

    arguments = floats(4, 3, 5), floats(3), floats(3), floats(4, 3, 5)
    assert_agrees(tensmith.compile(tensmith.parse(text)), both, *arguments)


@pytest.mark.parametrize("shapes", [None, ("n,",)])
def test_an_export_for_several_platforms_takes_only_its_arguments(shapes):
    def function(x):
        return lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos)

    x = floats(3)
    specs = jax.export.symbolic_args_specs((x,), shapes) if shapes else [x]
    export = jax.export.export(jax.jit(function), platforms=["cpu", "cuda"])(*specs)
    assert_agrees(tensmith.compile(export), function, x)
