"""The programs of `numpy_cases` as Numba's parallel loops, with constants of the arrays' type."""

import math

import numba
import numpy as np
from numba import prange

parallel = numba.njit(parallel=True, cache=True, error_model="numpy")


@parallel
def black_scholes(price, strike, years, rate, volatility):
    half, scale = price.dtype.type(0.5), price.dtype.type(math.sqrt(0.5))
    call, put = np.empty_like(price), np.empty_like(price)
    for i in prange(len(price)):
        spread = volatility * math.sqrt(years[i])
        drift = (rate + half * volatility * volatility) * years[i]
        d1 = (math.log(price[i] / strike[i]) + drift) / spread
        n1, n2 = half + half * math.erf(d1 * scale), half + half * math.erf((d1 - spread) * scale)
        discounted = strike[i] * math.exp(-rate * years[i])
        call[i] = price[i] * n1 - discounted * n2
        put[i] = call[i] - price[i] + discounted
    return call, put


@parallel
def haversine(lat1, lon1, lat2, lon2):
    real = lat1.dtype.type
    degree, half, diameter = real(math.pi / 180), real(math.pi / 360), real(12742)
    out = np.empty_like(lat1)
    for i in prange(len(out)):
        north, east = math.sin((lat2[i] - lat1[i]) * half), math.sin((lon2[i] - lon1[i]) * half)
        across = math.cos(lat1[i] * degree) * math.cos(lat2[i] * degree) * east * east
        out[i] = diameter * math.asin(math.sqrt(north * north + across))
    return out


@parallel
def softmax(x):
    out, zero = np.empty_like(x), x.dtype.type(0)
    for i in prange(len(x)):
        top, total = x[i, 0], zero
        for j in range(x.shape[1]):
            top = max(top, x[i, j])
        for j in range(x.shape[1]):
            out[i, j] = math.exp(x[i, j] - top)
            total += out[i, j]
        for j in range(x.shape[1]):
            out[i, j] /= total
    return out


@parallel
def layer_norm(x, gain, bias):
    real = x.dtype.type
    out, zero, width, tiny = np.empty_like(x), real(0), real(x.shape[1]), real(1e-5)
    for i in prange(len(x)):
        total, square = zero, zero
        for j in range(x.shape[1]):
            total += x[i, j]
        mean = total / width
        for j in range(x.shape[1]):
            square += (x[i, j] - mean) * (x[i, j] - mean)
        deviation = math.sqrt(square / width + tiny)
        for j in range(x.shape[1]):
            out[i, j] = (x[i, j] - mean) / deviation * gain[j] + bias[j]
    return out


@parallel
def gelu(x):
    real = x.dtype.type
    out, half, one, a, b = np.empty_like(x), real(0.5), real(1), real(0.7978845608), real(0.044715)
    for i in prange(len(x)):
        out[i] = half * x[i] * (one + math.tanh(a * (x[i] + b * x[i] * x[i] * x[i])))
    return out


@parallel
def pairwise_distances(a, b):
    out = np.empty((len(a), len(b)), a.dtype)
    for i in prange(len(a)):
        for j in range(len(b)):
            x, y, z = a[i, 0] - b[j, 0], a[i, 1] - b[j, 1], a[i, 2] - b[j, 2]
            out[i, j] = math.sqrt(x * x + y * y + z * z)
    return out


@parallel
def kmeans_step(points, centres):
    nearest, zero = np.zeros(len(points), np.int64), points.dtype.type(0)
    for i in prange(len(points)):
        least = np.inf
        for k in range(len(centres)):
            square = zero
            for j in range(points.shape[1]):
                square += (points[i, j] - centres[k, j]) * (points[i, j] - centres[k, j])
            if square < least:
                least, nearest[i] = square, k
    sums, counts = np.zeros_like(centres), np.zeros(len(centres), np.int64)
    for i in range(len(points)):
        counts[nearest[i]] += 1
        for j in range(points.shape[1]):
            sums[nearest[i], j] += points[i, j]
    for k in range(len(centres)):
        for j in range(points.shape[1]):
            sums[k, j] /= max(counts[k], 1)
    return nearest, sums


@parallel
def heat_step(u):
    new, rate, four = np.empty_like(u), u.dtype.type(0.2), u.dtype.type(4)
    for j in range(u.shape[1]):
        new[0, j], new[-1, j] = u[0, j], u[-1, j]
    for i in prange(1, len(u) - 1):
        new[i, 0], new[i, -1] = u[i, 0], u[i, -1]
        for j in range(u.shape[1] - 2):
            around = u[i + 1, j + 1] + u[i - 1, j + 1] + u[i, j + 2] + u[i, j]
            new[i, j + 1] = u[i, j + 1] + rate * (around - four * u[i, j + 1])
    return new


@parallel
def nbody_forces(position, mass):
    out, zero, soft = np.empty_like(position), mass.dtype.type(0), mass.dtype.type(0.01)
    for i in prange(len(mass)):
        fx, fy, fz = zero, zero, zero
        for j in range(len(mass)):
            x, y = position[j, 0] - position[i, 0], position[j, 1] - position[i, 1]
            z = position[j, 2] - position[i, 2]
            square = x * x + y * y + z * z + soft
            pull = mass[j] / (square * math.sqrt(square))
            fx, fy, fz = fx + x * pull, fy + y * pull, fz + z * pull
        out[i, 0], out[i, 1], out[i, 2] = fx, fy, fz
    return out


@parallel
def adam(weights, gradient, mean, square, rate):
    real = weights.dtype.type
    a, b, c, d, tiny = real(0.9), real(0.1), real(0.999), real(0.001), real(1e-8)
    for i in prange(len(weights)):
        mean[i] = a * mean[i] + b * gradient[i]
        square[i] = c * square[i] + d * gradient[i] * gradient[i]
        weights[i] -= rate * mean[i] / (math.sqrt(square[i]) + tiny)
    return weights, mean, square


@parallel
def normalise_image(pixels, mean, deviation):
    out, full = np.empty(pixels.shape, mean.dtype), mean.dtype.type(255)
    for i in prange(len(pixels)):
        for j in range(pixels.shape[1]):
            for k in range(3):
                out[i, j, k] = (pixels[i, j, k] / full - mean[k]) / deviation[k]
    return out


@numba.njit(cache=True, error_model="numpy")
def _column_moments(table):
    mean, square = np.zeros_like(table[0]), np.zeros_like(table[0])
    for i in range(len(table)):
        for j in range(len(mean)):
            mean[j] += table[i, j]
    mean /= len(table)
    for i in range(len(table)):
        for j in range(len(mean)):
            square[j] += (table[i, j] - mean[j]) * (table[i, j] - mean[j])
    square /= len(table)
    return mean, np.sqrt(square)


@parallel
def standardise_columns(table):
    out = np.empty_like(table)
    mean, deviation = _column_moments(table)
    for i in prange(len(table)):
        for j in range(len(mean)):
            out[i, j] = (table[i, j] - mean[j]) / deviation[j]
    return out


@parallel
def logistic_loss(scores, labels):
    total, one, tiny = 0.0, scores.dtype.type(1), scores.dtype.type(1e-6)
    for i in prange(len(scores)):
        chance = min(max(one / (one + math.exp(-scores[i])), tiny), one - tiny)
        total += labels[i] * math.log(chance) + (one - labels[i]) * math.log(one - chance)
    return -total / len(scores)


@parallel
def cosine_similarity(a, b):
    out, zero = np.empty(len(a), a.dtype), a.dtype.type(0)
    for i in prange(len(a)):
        dot, left, right = zero, zero, zero
        for j in range(a.shape[1]):
            dot += a[i, j] * b[i, j]
            left += a[i, j] * a[i, j]
            right += b[i, j] * b[i, j]
        out[i] = dot / (math.sqrt(left) * math.sqrt(right))
    return out
