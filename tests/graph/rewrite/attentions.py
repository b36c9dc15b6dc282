"""Attention in NumPy, in the ways that people write it. Each takes q, k, v and a bias."""

import numpy as np

import tensmith


def softmax(s, axis=-1):
    e = np.exp(s - s.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def scores(q, k):
    return q @ k.swapaxes(-1, -2) * 0.3


def gaps(q, k):
    """How far each key lies before each query. The last of both are level."""
    queries, keys = q.shape[-2], k.shape[-2]
    return np.arange(queries)[:, None] + (keys - queries) - np.arange(keys)


def plain(q, k, v, bias):
    return softmax(scores(q, k)) @ v


def causal(q, k, v, bias):
    return softmax(np.where(gaps(q, k) >= 0, scores(q, k), -np.inf)) @ v


def sliding(q, k, v, bias):
    hidden = (gaps(q, k) < 0) | (gaps(q, k) >= 20)
    return softmax(np.where(hidden, -np.inf, scores(q, k))) @ v


def padded(q, k, v, bias):
    return softmax(np.where(bias[0] > -0.5, scores(q, k), -np.inf)) @ v


def added_infinity(q, k, v, bias):
    return softmax(scores(q, k) + np.where(gaps(q, k) >= 0, 0, -np.inf).astype(q.dtype)) @ v


def added_number(q, k, v, bias):
    return softmax(scores(q, k) + (gaps(q, k) < 0).astype(q.dtype) * -1e4) @ v


def filled(q, k, v, bias):
    """Its first rows see no key, and so weigh all alike."""
    return softmax(np.where(gaps(q, k) > k.shape[-2] - q.shape[-2], scores(q, k), -1e9)) @ v


def filled_and_lifted(q, k, v, bias):
    """The bias brings back the keys that the fill hid."""
    return (
        softmax(
            np.where(gaps(q, k) >= 0, scores(q, k), -1024) + 1024 * (gaps(q, k) < 0).astype(q.dtype)
        )
        @ v
    )


def capped_and_biased(q, k, v, bias):
    return softmax(5 * np.tanh((q / 3) @ k.swapaxes(-1, -2) / 5) + bias) @ v


def heads_inside(q, k, v, bias):
    """The heads lie side by side in each token's vector."""
    q, k, v = (x.transpose(0, 2, 1, 3).copy() + 1 for x in (q, k, v))
    y = causal(*(x.transpose(0, 2, 1, 3) for x in (q, k, v)), bias)
    return y.transpose(0, 2, 1, 3)


def repeated_heads(q, k, v, bias):
    return causal(q, *(np.repeat(x[:, :2], 2, axis=1) for x in (k, v)), bias)


def broadcast_heads(q, k, v, bias):
    return causal(q.reshape(len(q), 2, 2, *q.shape[2:]), k[:, :2, None], v[:, :2, None], bias)


def one_head_of_keys(q, k, v, bias):
    return causal(q, k[:, :1], v[:, :1], bias)


def shared_queries(q, k, v, bias):
    return causal(q[:, :1], k, v, bias)


def stacked_heads(q, k, v, bias):
    """The queries of the heads that share keys are rows of one matrix."""
    batch, heads, queries, width = q.shape
    s = scores(q.reshape(batch, 2, -1, width), k[:, :2]).reshape(batch, heads, queries, -1)
    p = softmax(np.where(gaps(q, k) >= 0, s, -np.inf))
    return p.reshape(batch, 2, 2 * queries, -1) @ v[:, :2]


def by_columns(q, k, v, bias):
    return softmax(scores(k, q), -2).swapaxes(-1, -2) @ v


def by_einsum(q, k, v, bias):
    return np.einsum("bhqk,bhkd->bhqd", softmax(np.einsum("bhqd,bhkd->bhqk", q, k) * 0.3), v)


def tokens_first(q, k, v, bias):
    """As JAX's models have it."""
    q, k, v = (x.transpose(0, 2, 1, 3) for x in (q, k, v))
    s = np.einsum("bqhd,bkhd->bhqk", q, k) * 0.3 + bias
    return np.einsum("bhqk,bkhd->bqhd", softmax(s), v)


def in_a_loop(q, k, v, bias):
    return tensmith.fori_loop(0, 3, lambda _, x: causal(x, k, v[..., :8], bias), q)


def _blind_rows(q, k):
    return softmax(np.where(gaps(q, k) > k.shape[-2] - q.shape[-2] + 2, scores(q, k), -np.inf))


def nans_zeroed(q, k, v, bias):
    return np.where(np.isnan(p := _blind_rows(q, k)), 0, p) @ v


def rows_zeroed(q, k, v, bias):
    return np.where(np.arange(q.shape[-2])[:, None] < 3, 0, _blind_rows(q, k)) @ v


# fmt: off
WAYS = (
    plain, causal, sliding, padded, added_infinity, added_number, filled, filled_and_lifted,
    capped_and_biased, heads_inside, repeated_heads, broadcast_heads, one_head_of_keys,
    shared_queries, stacked_heads, by_columns, by_einsum, tokens_first, in_a_loop, nans_zeroed,
    rows_zeroed,
)
# fmt: on


def inputs(queries=45, keys=70, batch=2, heads=4, width=8, values=12, dtype=np.float32):
    rng, rows = np.random.default_rng(0), [(queries, width), (keys, width), (keys, values)]
    shapes = [*((batch, heads, *x) for x in rows), (queries, keys)]
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def gradient_of(attention, given, argnums=(0, 1, 2), of=tensmith.value_and_grad):
    def loss(q, k, v, bias):
        return np.sin(attention(q, k, v, bias)).sum()

    return tensmith.trace(of(loss, argnums=argnums), *given)
