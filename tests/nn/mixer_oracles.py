"""The mixers as slow float64 loops and dense matrices, for one example whose first token is a class token."""

import dataclasses
import itertools

import numpy as np
import scipy.interpolate
import scipy.signal
from scipy.special import expit, log_expit, ndtr, softmax

from tests.functional import oracles

HEADS, GRID = 2, (4, 5)


@dataclasses.dataclass
class Layer:
    """Weights by name, and the tokens' positions."""

    weights: dict
    positions: np.ndarray
    alibi: bool = False

    def __getitem__(self, name):
        return self.weights[name]

    def dense(self, name, x):
        return x @ self[f"{name}.kernel"] + self.weights.get(f"{name}.bias", 0)

    def heads(self, name, x):
        return self.dense(name, x).reshape(len(x), HEADS, -1)

    def encode(self, x):
        own = {
            name.rpartition(".")[2].rpartition("_")[2]: w for name, w in self.weights.items() if "positional" in name
        }
        if not own:
            return x
        x = (oracles.cayley(oracles.skew(own["skew"], x.shape[-1])) @ x[..., None])[..., 0]
        return oracles.rope(x[None], self.positions, own["frequencies"])[0]

    def bias(self):
        distance = np.linalg.norm(self.positions[1:, None] - self.positions[None, 1:], axis=-1)
        return -self.alibi * np.array([2.0**-4, 2.0**-8])[:, None, None] * np.pad(distance, (1, 0))

    def convolve(self, name, patches, grid=GRID):
        planes, kernel = patches.reshape(*grid, -1), self[f"{name}.kernel"]
        maps = [scipy.signal.correlate2d(planes[..., c], kernel[..., c], "same") for c in range(kernel.shape[-1])]
        return np.stack(maps, axis=-1).reshape(len(patches), -1) + self.weights.get(f"{name}.bias", 0)

    def rms(self, name, x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * self[f"{name}.scale"]

    def spline(self, name, x, order=3):
        knots = -1 + 0.4 * np.arange(-order, 6 + order)
        y = silu(x) @ self[f"{name}.kernel"]
        for j, coefficients in enumerate(self[f"{name}.coefficients"]):
            basis = scipy.interpolate.BSpline.basis_element(knots[j : j + order + 2], extrapolate=False)
            y = y + np.nan_to_num(basis(x)) @ (coefficients * self[f"{name}.scale"])
        return y

    def sines(self, name, x):
        inputs, y = x.shape[1], self[f"{name}.bias"]
        for g, i in itertools.product(range(8), range(inputs)):
            phase = 7.74131 * ((g + 1) / 9 + np.pi * i / (inputs - 1))
            y = y + np.outer(
                np.sin(self[f"{name}.frequencies"][g] * x[:, i] + phase), self[f"{name}.kernel"][g * inputs + i]
            )
        return y


def silu(x):
    return x * expit(x)


def dots(q, k):
    return np.einsum("ihc,jhc->hij", q, k)


def weighted(weights, v):
    return np.einsum("hij,jhc->ihc", weights, v).reshape(len(v), -1)


def attention(w, x, project):
    q, k, v = (project(name, x).reshape(len(x), HEADS, -1) for name in ("query", "key", "value"))
    return weighted(softmax(dots(w.encode(q), w.encode(k)) / q.shape[-1] ** 0.5 + w.bias(), axis=-1), v)


def fourier(w, x):
    q, k = w.encode(w.heads("query", x)), w.encode(w.heads("key", x))
    kernel = np.prod(np.sinc(w["radius"] * (q[:, None] - k[None]) / np.pi) ** 4, axis=-1).transpose(2, 0, 1)
    kernel = kernel * np.exp(w.bias())
    return w.dense("output", weighted(kernel / kernel.sum(-1, keepdims=True), w.heads("value", x)))


def fnet(w, x):
    return np.fft.fft2(x, norm="ortho").real


def linear(w, x, causal=False):
    q, k = (np.where(each > 0, each + 1, np.exp(each)) for each in (w.heads("query", x), w.heads("key", x)))
    turn = np.roll(np.arange(len(x)), 1)  # the class token is read last
    seen = turn[:, None] >= turn[None] if causal else 1
    weights = seen * dots(w.encode(q), w.encode(k)) / ((seen * dots(q, k)).sum(-1, keepdims=True) + 1e-6)
    return w.dense("output", weighted(weights, w.heads("value", x)))


def elfatt(w, x, window):
    q, k, v = (w.heads(name, x) for name in ("query", "key", "value"))
    q[:, 1], k[:, 1] = softmax(q[:, 1], axis=1), softmax(k[:, 1], axis=0)
    scores = dots(w.encode(q), w.encode(k))
    far = scores[1] @ v[:, 1]
    far[1:] += w.convolve("global_convolution", v[1:, 1])
    logits, cells = scores[0] / q.shape[-1] ** 0.5 + w.bias()[0], 1 + np.arange(len(x) - 1).reshape(GRID)
    near = softmax(logits, axis=-1) @ v[:, 0]  # which stands for the class token alone
    for top, left in itertools.product(*(range(0, side, window) for side in GRID)):
        block = cells[top : top + window, left : left + window]
        own = block.ravel()
        near[own] = softmax(logits[np.ix_(own, own)], axis=-1) @ v[own, 0]
        near[own] += w.convolve("local_convolution", v[own, 0], block.shape)
    return w.dense("output", np.hstack([near, far]))


def recurrence(q, k, v, gates, order):
    state, outputs = 0, np.zeros_like(v)
    for t in order:
        state = np.exp(gates[t])[..., None] * state + k[t][..., None] * v[t][:, None]
        outputs[t] = np.einsum("hk,hkv->hv", q[t], state)
    return outputs


def gla(w, x, causal=False):
    if "convolution.kernel" in w.weights:
        x = np.vstack([x[:1], silu(w.convolve("convolution", x[1:]))])
    q, k, v = w.encode(w.heads("query", x)), w.encode(w.heads("key", x)), w.heads("value", x)
    logits = w.dense("decay_up", w.dense("decay_down", x))
    if any("positional" in name for name in w.weights):
        logits = np.repeat((logits[:, ::2] + logits[:, 1::2]) / 2, 2, axis=1)
    gates, q, turn = log_expit(logits).reshape(len(x), -1, *q.shape[1:]) / 16, q / q.shape[-1] ** 0.5, np.arange(len(x))
    if causal:
        mixed = w.rms("norm", recurrence(q, k, v, gates[:, 0], np.roll(turn, -1)))
        return w.dense("output", mixed.reshape(x.shape) * silu(w.dense("gate", x)))
    mixed = (recurrence(q, k, v, gates[:, 0], turn) + recurrence(q, k, v, gates[:, 1], turn[::-1])) / 2
    share = expit(w.heads("gate", x))
    mixed = share * w.rms("norm", mixed) + (1 - share) * w.rms("local_norm", x.reshape(v.shape))
    return w.dense("output", silu(mixed).reshape(x.shape))


def scan(w, name, a):
    u = silu(
        w[f"{name}.taps_bias"]
        + np.stack(
            [
                scipy.signal.lfilter(taps[::-1], 1, channel)
                for taps, channel in zip(w[f"{name}.taps"].T, a.T, strict=True)
            ],
            axis=1,
        )
    )
    rates = np.exp(w[f"{name}.log_rates"])
    step, b, c = np.split(w.dense(f"{name}.select", u), [-2 * len(rates), -len(rates)], axis=1)
    delta = np.logaddexp(0, w.dense(f"{name}.step", step) + w[f"{name}.step_bias"])
    state, y = 0, w[f"{name}.skip"] * u
    for t in range(len(a)):
        state = np.exp(-delta[t] * rates) * state + np.outer(b[t], delta[t] * u[t])
        y[t] += c[t] @ state
    return y


def mamba(w, x):
    both = "directions.1.skip" in w.weights
    order = np.insert(np.arange(1, len(x)), (len(x) - 1) // 2 if both else len(x) - 1, 0)
    a = w.dense("input", x[order])
    y = (
        (scan(w, "directions.0", a) + scan(w, "directions.1", a[::-1])[::-1]) / 2
        if both
        else scan(w, "directions.0", a)
    )
    return w.dense("output", y[np.argsort(order)] * silu(w.dense("gate", x)))


def kan(w, x, basis="spline"):
    project = getattr(w, basis)
    return project("output", attention(w, x, project))


def hybrid(w, x):
    mixed = attention(w, x, w.dense)
    if "balance_logit" in w.weights:
        share = expit(w["balance_logit"])
        mixed[1:] = share * mixed[1:] + (1 - share) * w.convolve("convolution", x[1:])
    else:
        mixed[1:] += w.convolve("convolution", w.dense("value", x)[1:])
    return w.dense("output", mixed)


def conv_mlp(w, x):
    hidden = w.dense("up", x)
    hidden[1:] = w.convolve("convolution", hidden[1:])
    return w.dense("down", hidden * ndtr(hidden))


def swiglu(w, x):
    return w.dense("down", silu(w.dense("gate", x)) * w.dense("up", x))


def quadratic_kan(w, x):
    return w.spline("down", w.spline("up", x, 2), 2)
