"""The programs of `numpy_cases`, rewritten as users of JAX, Numba and numexpr would write them."""

import math
import types

import numpy as np


def for_jax(program, arguments):
    import jax
    import jax.scipy.special

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_cpu_enable_async_dispatch", False)

    def heat_step(u):
        around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        return u.at[1:-1, 1:-1].add(0.2 * (around - 4 * u[1:-1, 1:-1]))

    names = program.__globals__ | {"np": jax.numpy, "erf": jax.scipy.special.erf}
    source = types.FunctionType(program.__code__, names)
    values = [jax.numpy.array(x) if isinstance(x, np.ndarray) else x for x in arguments]
    if program.__name__ != "adam":
        compiled = jax.jit(heat_step if program.__name__ == "heat_step" else source)
        return lambda: jax.block_until_ready(compiled(*values))
    update = jax.jit(source, donate_argnums=(0, 2, 3))

    def step():
        values[0], values[2], values[3] = results = jax.block_until_ready(update(*values))
        return results

    return step


def for_numba(program, arguments):
    import numpy_numba

    compiled = getattr(numpy_numba, program.__name__)
    real = next(x.dtype.type for x in arguments if x.dtype.kind == "f")
    values = [real(x) if isinstance(x, float) else x for x in arguments]
    return lambda: compiled(*values)


def for_numexpr(program, arguments):
    """NumPy does the reductions, at which it is faster. Without `erf` there is no Black-Scholes."""
    import numexpr

    real = next(x.dtype.type for x in arguments if x.dtype.kind == "f")

    def run(text, out=None, **values):
        typed = {name: real(x) if isinstance(x, float) else x for name, x in values.items()}
        return numexpr.evaluate(text, typed, {}, out=out)

    def haversine(a, b, c, d):
        inner = "sin((c-a)*h)**2 + cos(a*r)*cos(c*r)*sin((d-b)*h)**2"
        degree = math.pi / 180
        return run(f"12742*arcsin(sqrt({inner}))", a=a, b=b, c=c, d=d, r=degree, h=degree / 2)

    def softmax(x):
        e = run("exp(x - m)", x=x, m=x.max(-1, keepdims=True))
        return run("e / s", e, e=e, s=e.sum(-1, keepdims=True))

    def layer_norm(x, g, b):
        m = x.mean(-1, keepdims=True)
        s = np.sqrt(run("(x - m)**2", x=x, m=m).mean(-1, keepdims=True) + real(1e-5))
        return run("(x - m) / s * g + b", x=x, m=m, s=s, g=g, b=b)

    def gelu(x):
        return run("h*x*(1 + tanh(a*(x + b*x**3)))", x=x, h=0.5, a=0.7978845608, b=0.044715)

    def pairwise_distances(a, b):
        parts = {f"a{k}": a[:, k, None] for k in range(3)} | {f"b{k}": b[:, k] for k in range(3)}
        return run("sqrt((a0-b0)**2 + (a1-b1)**2 + (a2-b2)**2)", **parts)

    def kmeans_step(points, centres):
        nearest = run("(p - c)**2", p=points[:, None], c=centres).sum(-1).argmin(1)
        members = (nearest[:, None] == np.arange(len(centres))).astype(real)
        return nearest, members.T @ points / np.maximum(members.sum(0), 1)[:, None]

    def heat_step(u):
        new, around = u.copy(), {"n": u[2:, 1:-1], "s": u[:-2, 1:-1], "e": u[1:-1, 2:]}
        text = "c + a*(n + s + e + w - 4*c)"
        run(text, new[1:-1, 1:-1], c=u[1:-1, 1:-1], w=u[1:-1, :-2], a=0.2, **around)
        return new

    def nbody_forces(position, mass):
        x, y, z = (column - column[:, None] for column in position.T)
        square = run("x*x + y*y + z*z + e", x=x, y=y, z=z, e=0.01)
        pull = run("m / (s*sqrt(s))", m=mass, s=square)
        return np.stack([np.einsum("ij,ij->i", apart, pull) for apart in (x, y, z)], 1)

    def adam(w, g, m, v, rate):
        run("a*m + b*g", m, m=m, g=g, a=0.9, b=0.1)
        run("a*v + b*g*g", v, v=v, g=g, a=0.999, b=0.001)
        return run("w - r*m/(sqrt(v) + e)", w, w=w, m=m, v=v, r=rate, e=1e-8), m, v

    def normalise_image(pixels, m, s):
        return run("(p/255 - m)/s", p=pixels.astype(real), m=m, s=s)

    def standardise_columns(t):
        m = t.mean(0)
        return run("(t - m)/s", t=t, m=m, s=np.sqrt(run("(t - m)**2", t=t, m=m).mean(0)))

    def logistic_loss(s, y):
        p = run("1/(1 + exp(-s))", s=s).clip(1e-6, 1 - 1e-6)
        return -run("y*log(p) + (1 - y)*log(1 - p)", p=p, y=y).mean()

    def cosine_similarity(a, b):
        dot, left, right = (run("p*q", p=p, q=q).sum(1) for p, q in ((a, b), (a, a), (b, b)))
        return dot / np.sqrt(left * right)

    rewritten = locals().get(program.__name__)
    return rewritten and (lambda: rewritten(*arguments))
