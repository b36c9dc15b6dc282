"""JAX programs as users write them. Each row has a function and its arguments."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_random = np.random.default_rng(0)
SPECIAL = np.float32([0, -0.0, 1, -1, np.nan, np.inf, -np.inf, 2.5, -2.5, 0.5, 1e10, -np.nan])
SEVEN = np.int32(7)


def floats(*shape):
    return _random.standard_normal(shape).astype("f")


def integers(low, high, *shape):
    return _random.integers(low, high, shape, "i")


def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)


def flax_layer_norm(x, scale):
    mean = x.mean(-1)
    variance = jnp.maximum(0, lax.square(x).mean(-1) - lax.square(mean))
    return (x - mean[..., None]) * (lax.rsqrt(variance[..., None] + 1e-6) * scale)


def rms_norm(x):
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def block(x, qkv, scale):
    q, k, v = jnp.einsum("btd,dchk->cbthk", flax_layer_norm(x, scale), qkv)
    heads = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    return jax.nn.gelu(layer_norm(x + heads.reshape(x.shape)))


def conv(x, w, stride=1, **how):
    axes = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, w, (stride, stride), "SAME", dimension_numbers=axes, **how)


def pooled(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")


def classifier(w, x, labels):
    h = pooled(jax.nn.relu(conv(x, w, 2)))
    h = lax.reduce_window(h, 0.0, lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    scores = jax.nn.log_softmax(h.reshape(len(x), -1))
    return -jnp.take_along_axis(scores, labels[:, None], 1).mean()


def recurrent(w, xs):
    def step(h, x):
        return (jnp.tanh(jnp.concatenate([x, h], -1) @ w),) * 2

    return lax.scan(step, jnp.zeros((2, 4)), xs)[1].sum()


def collatz(n):
    def step(state):
        return jnp.where(state[0] % 2, 3 * state[0] + 1, state[0] // 2), state[1] + 1

    return lax.while_loop(lambda state: state[0] > 1, step, (n, 0))[1]


def wrapping(n):
    def step(state):
        mixed = state[0] * 1103515245 + 12345
        return state[0] + 1, state[1] + mixed % 7 + jnp.arange(9)[mixed]

    end, total = lax.while_loop(lambda state: state[0] < n, step, (0, 0))
    return total, end * 1103515245 % 7


def triangle(x):
    def row(i, y):
        return lax.fori_loop(i, 6, lambda j, z: z.at[i, j].add(z[i - 1, j - 1]), y)

    return lax.fori_loop(0, 4, row, x)


def draws(seed, logits):
    key = jax.random.key(seed)
    return (
        jax.random.bits(key, (9,)),
        jax.random.normal(key, (5, 7)),
        jax.random.categorical(key, logits),
    )


def scatters(x, at, rows):
    return (
        *(x.at[at].max(rows), x.at[at].set(1.0), x.at[at, at].add(rows[:, 0])),
        *(x.at[:, at].mul(2.0), x.at[at].apply(jnp.sin), x.at[at].get(mode="fill")),
        jax.vmap(lambda row, column: row.at[column].add(1))(rows, at),
    )


def slices(x, at):
    return (
        lax.dynamic_slice(x, (at, at), (2, 3)),
        lax.dynamic_update_slice(x, -x[:2, :2], (at, -at)),
        *(x.at[at].set(0), x.at[1, at - 5].add(3), x.at[::2, 1:].mul(2), x[at, ::-2]),
        lax.pad(x, 9.0, [(-1, 2, 1), (1, -2, 2)]),
    )


def any_regions(x, k):
    def pool(y):
        return lax.reduce_window(y, -jnp.inf, lax.max, (1, 2, 2), (1, 1, 1), "VALID")

    starts = np.float32(0), np.int32(0)
    both = lax.reduce((x, k), starts, lambda a, b: (a[0] + b[0], a[1] ^ b[1]), (0, 2))
    return both, jax.jvp(pool, (x,), (2 * x,)), lax.cumlogsumexp(x, 1), (x > 1).any(0)


def on_integers(a, b):
    shifts = a << b, a >> b, lax.shift_right_logical(a, b)
    return lax.div(a, b), lax.rem(a, b), a // b, a % b, shifts, lax.clz(a), lax.population_count(a)


def conversions(x):
    casts = x.astype("i4"), x.astype("u1"), x.astype(bool), x.view("u1"), x.view("u1").view("i4")
    return casts, jnp.round(x), lax.round(x), jnp.cbrt(x), lax.reduce_precision(x, 5, 10)


def orders(x):
    sorts = jnp.sort(x), jnp.argsort(x), jnp.argsort(x, descending=True), lax.top_k(x, 5)
    return sorts, x.argmax(), x.argmin(), x.max(), jnp.maximum(x, x[::-1])


def spectra(x):
    z = jnp.fft.fft2(x) / 9
    return jnp.fft.irfft2(jnp.fft.rfft2(x)), jnp.log(z + 5), jnp.tanh(z), jnp.sin(z), (z + 5) ** z


PROGRAMS = {
    "block": (block, floats(2, 8, 16), floats(16, 3, 2, 8) / 4, floats(16)),
    "classifier_gradient": (
        jax.value_and_grad(classifier, (0, 1)),
        *(floats(3, 3, 3, 4), floats(2, 16, 16, 3), integers(0, 16, 2)),
    ),
    "grouped_gradient": (
        jax.grad(lambda x, w: (conv(x, w, 2, feature_group_count=4) ** 2).sum(), (0, 1)),
        *(floats(2, 7, 7, 4), floats(3, 3, 1, 8)),
    ),
    "recurrent_gradient": (jax.grad(recurrent), floats(7, 4), floats(6, 2, 3)),
    "embedding": (
        jax.value_and_grad(lambda table, at: (table[at] ** 2).sum()),
        *(floats(10, 4), integers(-12, 12, 3, 5)),
    ),
    "orders": (orders, SPECIAL),
    "keys": (lambda a, b: (jnp.lexsort((a, b)), a.argmin(0)), floats(3, 50), integers(0, 3, 3, 50)),
    "running": (lambda x: (x.cumsum(1), lax.cummax(x, 0, reverse=True)), floats(5, 9)),
    "draws": (draws, SEVEN, floats(4, 6)),
    "philox": (lambda seed: jax.random.bits(jax.random.key(seed, impl="rbg"), (3, 3)), SEVEN),
    "integers": (
        on_integers,
        np.int32([7, -7, 5, -(2**31), 0, 9]),
        np.int32([2, 2, 0, -1, 33, -3]),
    ),
    "conversions": (conversions, SPECIAL),
    "slices": (slices, floats(5, 6), SEVEN),
    "scatters": (scatters, floats(5, 6), np.int32([-8, 7, 2, 2, -1, 5, 0]), floats(7, 6)),
    "any_regions": (any_regions, floats(3, 4, 5), integers(0, 99, 3, 4, 5)),
    "switch": (
        lambda at, x: [lax.switch(at - n, [jnp.sin, jnp.cos, jnp.exp], x) for n in (0, 6, 9)],
        *(SEVEN, floats(4)),
    ),
    "collatz": (jax.vmap(collatz), integers(1, 50, 20)),
    "wrapping": (wrapping, np.int32(50)),
    "triangle": (triangle, floats(4, 5)),
    "backwards": (
        lambda x: lax.scan(lambda c, row: (c / 2 + row, c), x[0], x, reverse=True, unroll=2),
        floats(7, 3),
    ),
    "spectra": (spectra, floats(6, 8)),
    "special": (lambda x: (lax.lgamma(x), lax.erfc(x), lax.asinh(x)), abs(floats(9)) + 0.1),
}
