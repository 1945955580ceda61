"""Programs that people write in NumPy, and arguments of about `n` elements for each.

JAX runs the same source, with `np` and `erf` replaced. `numpy_peers` has the other rewrites.
"""

import math

import numpy as np
from scipy.special import erf


def black_scholes(price, strike, years, rate, volatility):
    spread = volatility * np.sqrt(years)
    d1 = (np.log(price / strike) + (rate + 0.5 * volatility**2) * years) / spread
    n1 = 0.5 + 0.5 * erf(d1 / math.sqrt(2))
    n2 = 0.5 + 0.5 * erf((d1 - spread) / math.sqrt(2))
    discounted = strike * np.exp(-rate * years)
    call = price * n1 - discounted * n2
    return call, call - price + discounted


def haversine(lat1, lon1, lat2, lon2):
    lat1, lon1, lat2, lon2 = map(np.radians, (lat1, lon1, lat2, lon2))
    across = np.cos(lat1) * np.cos(lat2) * np.sin((lon2 - lon1) / 2) ** 2
    return 2 * 6371.0 * np.arcsin(np.sqrt(np.sin((lat2 - lat1) / 2) ** 2 + across))


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def layer_norm(x, gain, bias):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain + bias


def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3)))


def pairwise_distances(a, b):
    return np.sqrt(((a[:, None, :] - b[None, :, :]) ** 2).sum(-1))


def kmeans_step(points, centres):
    nearest = ((points[:, None, :] - centres[None]) ** 2).sum(-1).argmin(1)
    members = (nearest[:, None] == np.arange(len(centres))).astype(points.dtype)
    return nearest, members.T @ points / np.maximum(members.sum(0), 1)[:, None]


def heat_step(u):
    new = u.copy()
    around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
    new[1:-1, 1:-1] += 0.2 * (around - 4 * u[1:-1, 1:-1])
    return new


def nbody_forces(position, mass):
    apart = position[None, :, :] - position[:, None, :]
    square = (apart**2).sum(-1) + 0.01
    return (apart * (mass / (square * np.sqrt(square)))[:, :, None]).sum(1)


def adam(weights, gradient, mean, square, rate):
    mean *= 0.9
    mean += 0.1 * gradient
    square *= 0.999
    square += 0.001 * gradient**2
    weights -= rate * mean / (np.sqrt(square) + 1e-8)
    return weights, mean, square


def normalise_image(pixels, mean, deviation):
    return (pixels.astype(mean.dtype) / 255 - mean) / deviation


def standardise_columns(table):
    return (table - table.mean(0)) / table.std(0)


def logistic_loss(scores, labels):
    chance = np.clip(1 / (1 + np.exp(-scores)), 1e-6, 1 - 1e-6)
    return -np.mean(labels * np.log(chance) + (1 - labels) * np.log(1 - chance))


def cosine_similarity(a, b):
    return (a * b).sum(1) / (np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1))


def arguments(n, dtype):
    """For each program, a function that makes them. Its largest array in NumPy has `n`."""
    random = np.random.default_rng(0)

    def uniform(low, high, *shape):
        return (random.random(shape, dtype) * (high - low) + low).astype(dtype)

    side, bodies = round(n**0.5), round((n / 3) ** 0.5)
    width = {1000: 50, 100_000: 250}.get(n, 1000)

    def table():
        return uniform(-3, 3, n // width, width)

    def image():
        return random.integers(0, 256, (bodies, bodies, 3), np.uint8)

    return {
        black_scholes: lambda: (uniform(5, 30, n), uniform(1, 99, n), uniform(1, 9, n), 0.02, 0.3),
        haversine: lambda: [uniform(-80, 80, n) for _ in range(4)],
        softmax: lambda: [table()],
        layer_norm: lambda: (table(), uniform(1, 2, width), uniform(0, 1, width)),
        gelu: lambda: [uniform(-3, 3, n)],
        pairwise_distances: lambda: (uniform(0, 1, bodies, 3), uniform(0, 1, bodies, 3)),
        kmeans_step: lambda: (uniform(0, 1, n // 64, 8), uniform(0, 1, 8, 8)),
        heat_step: lambda: [uniform(0, 1, side, side)],
        nbody_forces: lambda: (uniform(0, 1, bodies, 3), uniform(1, 2, bodies)),
        adam: lambda: (*(uniform(0.1, 1, n) for _ in range(4)), 1e-3),
        normalise_image: lambda: (image(), uniform(0.4, 0.5, 3), uniform(0.2, 0.3, 3)),
        standardise_columns: lambda: [table()],
        logistic_loss: lambda: (uniform(-3, 3, n), uniform(0, 1, n).round()),
        cosine_similarity: lambda: (table(), table()),
    }
