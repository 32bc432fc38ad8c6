"""Every optimizer's update rule as its paper states it, in plain NumPy.

The examples and benchmarks time fastopt against this, and the tests check fastopt against it. Each update
function takes the parameter `p`, its gradient `g`, its state, the step number `t` (from 1), the learning rate
and the hyperparameters. Other single letters follow the papers.
"""

import math
from collections import defaultdict
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import numpy as np

import fastopt


def update_sgd(p, g, state, t, lr, settings):
    if not settings.momentum:
        p -= lr * g
        return
    if settings.lr_in_momentum:
        g, lr = -lr * g, -1.0
    dampening = settings.dampening if "b" in state else 0
    state["b"] *= settings.momentum
    state["b"] += (1 - dampening) * g if dampening else g
    p -= lr * (g + settings.momentum * state["b"] if settings.nesterov else state["b"])


def update_adagrad(p, g, state, t, lr, settings):
    if "sum" not in state:
        state["sum"] += settings.initial_accumulator_value
    state["sum"] += g * g
    p -= lr / (1 + (t - 1) * settings.lr_decay) * g / _compute_denominator(state["sum"], settings)


def update_rmsprop(p, g, state, t, lr, settings):
    v = _update_ema(state["v"], g * g, settings.alpha)
    if settings.centered:
        v = np.maximum(v - _update_ema(state["mean"], g, settings.alpha) ** 2, 0)
    direction = g / _compute_denominator(v, settings)
    if settings.momentum:
        direction = state["b"] = settings.momentum * state["b"] + direction
    p -= lr * direction


def update_adadelta(p, g, state, t, lr, settings):
    delta = (
        g
        * np.sqrt(state["squared_updates"] + settings.eps)
        / np.sqrt(_update_ema(state["v"], g * g, settings.rho) + settings.eps)
    )
    _update_ema(state["squared_updates"], delta * delta, settings.rho)
    p -= lr * delta


def update_adam(p, g, state, t, lr, settings):
    m, v = _update_moments(g, state, settings, settings.amsgrad)
    c1, c2 = _get_bias_corrections(t, settings) if settings.bias_correction else (1, 1)
    if settings.eps_hat:
        p -= lr * math.sqrt(c2) / c1 * m / (np.sqrt(v) + settings.eps)
    else:
        p -= lr / c1 * m / (np.sqrt(v / c2) + settings.eps)


def update_adabound(p, g, state, t, lr, settings):
    (m, v), (c1, c2) = (
        _update_moments(g, state, settings, settings.amsbound),
        _get_bias_corrections(t, settings),
    )
    final = settings.final_lr * lr / settings.base_lr
    low, high = final * (1 - 1 / (settings.gamma * t + 1)), final * (1 + 1 / (settings.gamma * t))
    p -= m * np.clip(lr * math.sqrt(c2) / c1 / (np.sqrt(v) + settings.eps), low, high)


def update_adamax(p, g, state, t, lr, settings):
    state["u"] = np.maximum(settings.betas[1] * state["u"], np.abs(g) + settings.eps)
    p -= lr / (1 - settings.betas[0] ** t) * _update_ema(state["m"], g, settings.betas[0]) / state["u"]


def update_nadam(p, g, state, t, lr, settings):
    (m, v), (_, c2) = _update_moments(g, state, settings), _get_bias_corrections(t, settings)
    mu, next_mu = (settings.betas[0] * (1 - 0.96 ** (k * settings.momentum_decay) / 2) for k in (t, t + 1))
    product = state["product"] = state.get("product", 1.0) * mu
    nesterov_moment = (1 - mu) / (1 - product) * g + next_mu / (1 - product * next_mu) * m
    p -= lr * nesterov_moment / (np.sqrt(v / c2) + settings.eps)


def update_radam(p, g, state, t, lr, settings):
    (m, v), (c1, c2) = _update_moments(g, state, settings), _get_bias_corrections(t, settings)
    rho_infinity = 2 / (1 - settings.betas[1]) - 1
    rho = rho_infinity - 2 * t * settings.betas[1] ** t / c2
    if rho > 5:
        rectifier = math.sqrt(
            (rho - 4) * (rho - 2) * rho_infinity / ((rho_infinity - 4) * (rho_infinity - 2) * rho)
        )
        p -= lr / c1 * rectifier * math.sqrt(c2) * m / (np.sqrt(v) + settings.eps)
    else:
        p -= lr / c1 * m


def update_lion(p, g, state, t, lr, settings):
    p -= lr * np.sign(settings.betas[0] * state["m"] + (1 - settings.betas[0]) * g)
    _update_ema(state["m"], g, settings.betas[1])


def update_adabelief(p, g, state, t, lr, settings):
    m, (c1, c2) = _update_ema(state["m"], g, settings.betas[0]), _get_bias_corrections(t, settings)
    variance = _update_ema(state["variance"], (g - m) ** 2, settings.betas[1])
    variance += settings.eps_root
    p -= lr / c1 * m / (np.sqrt(variance / c2) + settings.eps)


def update_rprop(p, g, state, t, lr, settings):
    sign_product = np.sign(g) * state["previous"]
    factor = np.where(sign_product > 0, settings.etas[1], np.where(sign_product < 0, settings.etas[0], 1))
    state["size"] = np.clip(factor * (state["size"] if t > 1 else lr), *settings.step_sizes)
    state["previous"] = np.where(sign_product < 0, 0, g)
    p -= state["size"] * np.sign(state["previous"])


def update_asgd(p, g, state, t, lr, settings):
    eta = state.get("eta", lr)
    p -= eta * (settings.lambd * p + g)
    state["mean"] += (p - state["mean"]) / max(1, t - 1 - settings.t0)
    state["eta"] = lr / (1 + settings.lambd * lr * t) ** settings.alpha


def update_adafactor(p, g, state, t, lr, settings):
    decay, eps = (
        1 - t**settings.beta2_decay,
        settings.eps[0] or (1e-30 if settings.paper_form else np.finfo(p.dtype).eps),
    )
    squares, floor = (g * g + eps, 0) if settings.paper_form else (g * g, eps)
    if p.ndim < 2:
        v = _update_ema(state["v"], squares, decay)
    else:
        for name, axis in ("rows", -1), ("columns", -2):
            state[name] = decay * state.get(name, 0) + (1 - decay) * squares.mean(axis, keepdims=True)
        v = state["rows"] / np.maximum(state["rows"].mean(-2, keepdims=True), floor) * state["columns"]
    u = g / np.maximum(np.sqrt(v), floor)
    rate = min(lr * t / 1e4 if settings.warmup_init else lr, t**-0.5) if settings.relative_step else lr
    rate *= max(_compute_norm(p) / math.sqrt(p.size), settings.eps[1]) if settings.scale_parameter else 1
    update = rate * u / max(1, _compute_norm(u) / math.sqrt(p.size) / settings.d)
    p *= 1 - (rate if settings.paper_form else lr) * _get_decoupled_decay(settings)
    p -= _update_ema(state["m"], update, settings.beta1) if settings.beta1 else update


def update_lamb(p, g, state, t, lr, settings):
    (m, v), (c1, c2) = _update_moments(g, state, settings), _get_bias_corrections(t, settings)
    u = m / c1 / (np.sqrt(v / c2 + settings.eps_root) + settings.eps) + _get_decoupled_decay(settings) * p
    p -= lr * _compute_trust_ratio(p, u, settings) * u


def update_lars(p, g, state, t, lr, settings):
    update = -lr * _compute_trust_ratio(p, g, settings, settings.trust_coefficient, settings.eps) * g
    state["u"] = settings.momentum * state["u"] + update
    p *= 1 - lr * _get_decoupled_decay(settings)
    p += update + settings.momentum * state["u"] if settings.nesterov else state["u"]


def update_schedulefree(p, g, state, t, lr, settings):
    momentum = settings.momentum if hasattr(settings, "momentum") else settings.betas[0]
    if hasattr(settings, "betas"):
        g = g / (
            np.sqrt(_update_ema(state["v"], g * g, settings.betas[1]) / _get_bias_corrections(t, settings)[1])
            + settings.eps
        )
    lr *= min(1, t / max(settings.warmup_steps, 1))
    state["lr_max"] = max(lr, state.get("lr_max", 0))
    weight = t**settings.r * state["lr_max"] ** settings.weight_lr_power
    state["weight_sum"] = state.get("weight_sum", 0) + weight
    state["z"] = state.get("z", p) - lr * (g + _get_decoupled_decay(settings) * p)
    state["x"] += weight / state["weight_sum"] * (state["z"] - state["x"])
    p[...] = momentum * state["x"] + (1 - momentum) * state["z"]


def update_prodigy(p, g, state, t, lr, settings):
    """Yield the numerator and denominator of the `d` estimate, and receive their sums over all arrays."""
    (b1, b2), (c1, c2), d = settings.betas, _get_bias_corrections(t, settings), state.get("d", settings.d0)
    b3, origin = settings.beta3 or math.sqrt(b2), state.setdefault("origin", p.copy())
    rate = d * lr * (math.sqrt(c2) / c1 if settings.use_bias_correction else 1)
    m, v = _update_ema(state["m"], d * g, b1), _update_ema(state["v"], (d * g) ** 2, b2)
    state["s"] = b3 * state["s"] + d / settings.d0 * (d if settings.safeguard_warmup else rate) * g
    numerator, size = yield (
        d / settings.d0 * rate * float(np.vdot(g, origin - p)),
        float(np.abs(state["s"]).sum()),
    )
    state["n"] = b3 * state.get("n", 0) + numerator
    state["d_max"] = max(state.get("d_max", d), settings.d_coef * state["n"] / size)
    state["d"] = state["d_max"] if d == settings.d0 else min(state["d_max"], d * settings.growth_rate)
    p -= rate * (m / (np.sqrt(v) + state["d"] * settings.eps) + _get_decoupled_decay(settings) * p)


def update_muon(p, g, state, t, lr, settings):
    if settings.adamw or p.ndim < 2:
        return _update_with_adamw(p, g, state, t, lr, settings, settings.adamw_betas, settings.adamw_eps)
    m, (a, b, c) = _update_ema(state["m"], g, settings.momentum), settings.ns_coefficients
    x = _reshape_to_matrix(g + settings.momentum * (m - g) if settings.nesterov else m, settings)
    outputs, inputs = x.shape[::-1] if settings.output_axis else x.shape
    is_tall = len(x) > x.shape[1]
    x = (x.T if is_tall else x) / max(_compute_norm(x), settings.eps)
    for _ in range(settings.ns_steps):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    k = (
        0.04 * max(outputs, inputs)
        if settings.adjust_lr_fn == "match_rms_adamw"
        else max(1, outputs / inputs)
    )
    p -= lr * (_get_decoupled_decay(settings) * p + math.sqrt(k) * (x.T if is_tall else x).reshape(p.shape))
    return None


def update_soap(p, g, state, t, lr, settings):
    if settings.adamw or p.ndim < 2:
        return _update_with_adamw(p, g, state, t, lr, settings, settings.betas, settings.eps)
    g, (b1, b2), t = _reshape_to_matrix(g, settings), settings.betas, t - 1
    bases = state.setdefault("bases", [np.eye(n, dtype=p.dtype) for n in g.shape])
    if t:
        (u, w), (c1, c2) = bases, _get_bias_corrections(t, settings) if settings.correct_bias else (1, 1)
        state["m"] = b1 * state.get("m", 0) + (1 - b1) * g
        state["v"] = b2 * state.get("v", 0) + (1 - b2) * (u.T @ g @ w) ** 2
        direction = u @ (u.T @ state["m"] @ w / (np.sqrt(state["v"]) + settings.eps)) @ w.T
        p -= lr * math.sqrt(c2) / c1 * direction.reshape(p.shape)
        p *= 1 - lr * _get_decoupled_decay(settings)
    decay = b2 if settings.shampoo_beta is None else settings.shampoo_beta
    for axis, rows in enumerate((g, g.T)):
        if len(rows) <= settings.max_precond_dim:
            gram = state[axis] = decay * state.get(axis, 0) + (1 - decay) * rows @ rows.T
            if t == 0:
                bases[axis] = np.linalg.eigh(gram)[1][:, ::-1]
            elif t % settings.precondition_frequency == 0:
                order = np.argsort(-np.diag(bases[axis].T @ gram @ bases[axis]))
                bases[axis], state["v"] = (
                    np.linalg.qr(gram @ bases[axis][:, order])[0],
                    state["v"].take(order, axis),
                )
    return None


def _update_with_adamw(p, g, state, t, lr, settings, betas, eps):
    lr *= settings.adamw_lr_scale
    p *= 1 - lr * _get_decoupled_decay(settings)
    update_adam(
        p, g, state, t, lr, SimpleNamespace(betas=betas, eps=eps, amsgrad=0, bias_correction=1, eps_hat=0)
    )


def _reshape_to_matrix(x, settings):
    return x.reshape(-1, x.shape[-1]) if settings.output_axis else x.reshape(len(x), -1)


def _compute_norm(x):
    return float(np.linalg.norm(x))


def _compute_trust_ratio(p, u, settings, coefficient=1, eps=0):
    param_norm, update_norm = _compute_norm(p), _compute_norm(u)
    return (
        coefficient * param_norm / (update_norm + eps)
        if settings.trust_ratio and param_norm and update_norm
        else 1
    )


def _get_decoupled_decay(settings):
    return (
        settings.weight_decay
        if settings.decoupled_weight_decay and getattr(settings, "decouple", True)
        else 0
    )


def _update_ema(ema, value, decay):
    ema *= decay
    ema += (1 - decay) * value
    return ema


def _update_moments(g, state, settings, running_maximum=False):
    m, v = _update_ema(state["m"], g, settings.betas[0]), _update_ema(state["v"], g * g, settings.betas[1])
    return m, np.maximum(state["v_max"], v, out=state["v_max"]) if running_maximum else v


def _get_bias_corrections(t, settings):
    return 1 - settings.betas[0] ** t, 1 - settings.betas[1] ** t


def _compute_denominator(x, settings):
    return np.sqrt(x + settings.eps) if settings.eps_in_sqrt else np.sqrt(x) + settings.eps


RULES_THAT_APPLY_DECAY = (
    update_adafactor,
    update_lamb,
    update_lars,
    update_schedulefree,
    update_prodigy,
    update_muon,
    update_soap,
)
RULES = (
    update_sgd,
    update_adagrad,
    update_rmsprop,
    update_adadelta,
    update_adam,
    update_adabound,
    update_adamax,
    update_nadam,
    update_radam,
    update_lion,
    update_adabelief,
    update_rprop,
    update_asgd,
)
RULES += RULES_THAT_APPLY_DECAY


class PlainOptimizer:
    """Steps a list of arrays by the rule, hyperparameters and weight decay of `rule(params, **settings)`."""

    def __init__(self, rule, params, **settings):
        family = rule.__mro__[rule.__mro__.index(fastopt.Optimizer) - 1]
        self.update = next(
            update for update in RULES if update.__name__ == f"update_{family.__name__.lower()}"
        )
        self.settings = SimpleNamespace(**rule(np.zeros(1), **settings).state_dict()["groups"][0])
        self.params = params
        self.states = [defaultdict(partial(np.zeros_like, p)) for p in params]
        self.steps = [0] * len(params)

    def step(self, grads):
        results = [self.step_one(k, grad, self.settings.lr) for k, grad in enumerate(grads) if grad.size]
        generators = [generator for generator in results if generator is not None]
        sums = [sum(terms) for terms in zip(*map(next, generators), strict=True)]
        for generator in generators:
            with suppress(StopIteration):
                generator.send(sums)

    def eval(self):
        for p, state in zip(self.params, self.states, strict=True):
            p[...] = state.get("x", p)

    def step_one(self, k, g, lr):
        p, settings = self.params[k], self.settings
        if settings.weight_decay and not _get_decoupled_decay(settings):
            g = g + settings.weight_decay * p
        elif settings.weight_decay and self.update not in RULES_THAT_APPLY_DECAY:
            p *= 1 - lr * settings.weight_decay
        self.steps[k] += 1
        return self.update(p, g, self.states[k], self.steps[k], lr, settings)
