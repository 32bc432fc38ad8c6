"""Compares every rule with the library that defines it."""

import inspect

import numpy as np
import pytest

import fastopt
from reference import assert_close, create_random_arrays
from rule_table import ALL_CASES, parametrize_cases, parametrize_float_dtypes

pytestmark = pytest.mark.peers
adabound = pytest.importorskip("adabound")
jax = pytest.importorskip("jax")
optax = pytest.importorskip("optax")
prodigyopt = pytest.importorskip("prodigyopt")
pytorch_optimizer = pytest.importorskip("pytorch_optimizer")
schedulefree = pytest.importorskip("schedulefree")
torch = pytest.importorskip("torch")

SHAPES = [(7, 11), (33,), (2, 3, 5)]
TORCH_NAMES = {
    "Momentum": ("SGD", {"momentum": 0.9}),
    "Nesterov": ("SGD", {"momentum": 0.9, "nesterov": True}),
    "AMSGrad": ("Adam", {"amsgrad": True}),
}
OPTAX_RULES = {
    "Adagrad": lambda settings: optax.adagrad(settings.lr, settings.initial_accumulator_value, settings.eps),
    "RMSprop": lambda settings: optax.rmsprop(settings.lr, settings.alpha, settings.eps),
    "Lion": lambda settings: optax.lion(settings.lr, *settings.betas),
    "AdaBelief": lambda settings: optax.adabelief(
        settings.lr, *settings.betas, settings.eps, settings.eps_root
    ),
    "LAMB": lambda settings: optax.lamb(
        settings.lr, *settings.betas, settings.eps, settings.eps_root, settings.weight_decay
    ),
    "LARS": lambda settings: optax.lars(
        settings.lr,
        settings.weight_decay,
        True,
        settings.trust_coefficient,
        settings.eps,
        settings.trust_ratio,
        settings.momentum,
        settings.nesterov,
    ),
}


def parametrize_library_cases(name):
    return parametrize_cases(case for case in ALL_CASES if case.library == name)


@pytest.fixture(autouse=True)
def use_float64_default_dtype():
    # NAdam keeps its product of momenta in the default dtype.
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def copy_to_tensors(params):
    return [torch.tensor(p, requires_grad=True) for p in params]


def assert_steps_match(
    opt, reference, rng, steps=100, before_step=lambda tensors: None, drift=0.0, tolerance=None
):
    tensors = reference.param_groups[0]["params"]
    for step in range(steps):
        if step == steps // 2 and reference.defaults["lr"] and not isinstance(opt, fastopt.Rprop):
            reference.param_groups[0]["lr"] = opt.lr = opt.lr / 3
        noises = create_random_arrays(rng, [p.shape for p in opt.params], opt.params[0].dtype)
        grads = [noise + drift * p for noise, p in zip(noises, opt.params, strict=True)]
        for tensor, grad in zip(tensors, grads, strict=True):
            tensor.grad = torch.tensor(grad)
        before_step(tensors)
        reference.step()
        opt.step(grads)
    assert_close(opt.params, [tensor.detach().numpy() for tensor in tensors], tolerance)


@parametrize_library_cases("torch")
@parametrize_float_dtypes
@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.1, "maximize": True}], ids=["bare", "options"])
def test_matches_torch(case, dtype, options, simd_level, rng):
    params = create_random_arrays(rng, SHAPES, dtype)
    if options and case.rule is fastopt.Rprop:
        options = {"maximize": True}  # torch's has no weight decay
    name, implied_settings = TORCH_NAMES.get(case.rule.__name__, (case.rule.__name__, {}))
    reference = getattr(torch.optim, name)(
        copy_to_tensors(params), **implied_settings | case.settings | options, foreach=False
    )
    opt = case(params, **options)
    assert_steps_match(opt, reference, rng)
    for index, tensor in enumerate(reference.param_groups[0]["params"]):
        actual = opt.state_dict()["state"][f"params[{index}]"]
        for slot, value in reference.state[tensor].items():
            if value.ndim:
                assert_close([actual[slot]], [value.numpy()])


@pytest.mark.parametrize("name", ["Adam", "NAdam", "RAdam"])
def test_decoupled_decay_and_clipping_match_torch(name, rng):
    params, options = create_random_arrays(rng, SHAPES), {"weight_decay": 0.2, "decoupled_weight_decay": True}
    reference = getattr(torch.optim, name)(copy_to_tensors(params), **options, foreach=False)
    opt, norms = getattr(fastopt, name)(params, **options, clip_norm=11.8, clip_value=1.2), []

    def clip_gradients(tensors):
        norms.append(torch.nn.utils.clip_grad_norm_(tensors, 11.8).item())
        torch.nn.utils.clip_grad_value_(tensors, 1.2)

    assert_steps_match(opt, reference, rng, before_step=clip_gradients)
    assert min(norms) < 11.8 < max(norms)
    assert opt.grad_norm == pytest.approx(norms[-1], rel=1e-14)


@pytest.mark.parametrize("rule", [r for r in fastopt.RULES.values() if hasattr(torch.optim, r.__name__)])
def test_signature_matches_torch(rule):
    reference = inspect.signature(getattr(torch.optim, rule.__name__)).parameters
    actual = inspect.signature(rule).parameters
    positional = [
        name for name, parameter in actual.items() if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    ]
    assert positional == list(reference)[: len(positional)]
    opt = rule(np.zeros(1))
    for name in reference.keys() - {"params", "foreach", "fused", "capturable", "differentiable"}:
        assert getattr(opt, name) == reference[name].default


@parametrize_library_cases("adabound")
@parametrize_float_dtypes
@pytest.mark.parametrize("decay", [0.0, 0.1])
@pytest.mark.filterwarnings("ignore:This overload of add")
def test_matches_adabound_package(case, dtype, decay, simd_level, rng):
    params, settings = create_random_arrays(rng, SHAPES, dtype), {**case.settings, "weight_decay": decay}
    reference = adabound.AdaBound(copy_to_tensors(params), **settings, amsbound=case.rule is fastopt.AMSBound)
    assert_steps_match(case(params, **settings), reference, rng)


@parametrize_library_cases("optax")
@parametrize_float_dtypes
def test_matches_optax(case, dtype, simd_level, rng):
    params = create_random_arrays(rng, SHAPES, dtype)
    options = {"weight_decay": 0.1} if case.rule in (fastopt.LAMB, fastopt.LARS) else {}
    opt, expected = case(params, **options), [p.astype(float) for p in params]
    reference = OPTAX_RULES[case.rule.__name__](opt)
    with jax.enable_x64():
        state, update = reference.init(expected), jax.jit(reference.update)
        for _ in range(100):
            grads = create_random_arrays(rng, SHAPES, dtype)
            opt.step(grads)
            updates, state = update([g.astype(float) for g in grads], state, expected)
            expected = [
                p + np.asarray(update_value) for p, update_value in zip(expected, updates, strict=True)
            ]
    assert_close(params, expected)


@parametrize_float_dtypes
@pytest.mark.parametrize(
    ("rule", "settings", "sparse_rule"),
    [(fastopt.Adagrad, {}, torch.optim.Adagrad), (fastopt.Adam, {"eps_hat": True}, torch.optim.SparseAdam)],
)
def test_row_gradients_match_torch_sparse(rule, settings, sparse_rule, dtype, simd_level, rng):
    table = rng.standard_normal((50, 19)).astype(dtype)
    embedding = torch.nn.Embedding.from_pretrained(torch.tensor(table), freeze=False, sparse=True)
    opt, reference = (
        rule(table, 0.01, eps=1e-3, **settings),
        sparse_rule(embedding.parameters(), 0.01, eps=1e-3),
    )
    with torch.sparse.check_sparse_tensor_invariants():
        for _ in range(100):
            indices, values = rng.integers(0, 50, (4, 5)), rng.standard_normal((4, 5, 19)).astype(dtype)
            reference.zero_grad()
            embedding(torch.tensor(indices)).backward(torch.tensor(values))
            reference.step()
            opt.step(fastopt.RowGrad(indices, values))
    assert_close([table], [embedding.weight.detach().numpy()])


@pytest.mark.frameworks
@parametrize_library_cases("transformers")
@parametrize_float_dtypes
def test_adafactor_matches_transformers(case, dtype, rng):
    from transformers.optimization import Adafactor

    params = create_random_arrays(rng, SHAPES, dtype)
    opt = case(params, weight_decay=0.1)
    reference = Adafactor(
        copy_to_tensors(params),
        *(
            None if opt.relative_step else opt.lr,
            (opt.eps[0] or 1e-30, opt.eps[1]),
            opt.d,
            opt.beta2_decay,
            opt.beta1,
        ),
        *(opt.weight_decay, opt.scale_parameter, opt.relative_step, opt.warmup_init),
    )
    assert_steps_match(opt, reference, rng)


@parametrize_library_cases("schedulefree")
@parametrize_float_dtypes
@pytest.mark.parametrize("decay", [0.0, 0.1])
def test_matches_schedulefree_package(case, dtype, decay, rng):
    params, settings = create_random_arrays(rng, SHAPES, dtype), {**case.settings, "weight_decay": decay}
    reference_class = getattr(schedulefree, case.rule.__name__.removeprefix("ScheduleFree") + "ScheduleFree")
    opt, reference = case(params, **settings), reference_class(copy_to_tensors(params), **settings)
    reference.train()
    assert_steps_match(opt, reference, rng)
    opt.eval()
    reference.eval()
    assert_close(params, [tensor.detach().numpy() for tensor in reference.param_groups[0]["params"]])


@parametrize_library_cases("prodigyopt")
@parametrize_float_dtypes
@pytest.mark.parametrize("decay", [0.0, 0.1])
def test_matches_prodigyopt_package(case, dtype, decay, rng):
    params, settings = create_random_arrays(rng, SHAPES, dtype), {**case.settings, "weight_decay": decay}
    opt, reference = case(params, **settings), prodigyopt.Prodigy(copy_to_tensors(params), **settings)
    # The first rates come from differences of nearly equal parameters.
    tolerance = 1e-3 if dtype == "float32" else 1e-11
    assert_steps_match(opt, reference, rng, drift=1.0, tolerance=tolerance)
    assert opt.state[0]["d"] == pytest.approx(reference.param_groups[0]["d"], rel=tolerance)
    assert opt.state[0]["d"] > 5 * opt.d0


@pytest.mark.parametrize(
    ("rule", "reference", "unsupported"),
    [
        (fastopt.Prodigy, prodigyopt.Prodigy, {"fsdp_in_use", "slice_p"}),
        (fastopt.ScheduleFreeAdamW, schedulefree.AdamWScheduleFree, {"foreach"}),
        (fastopt.ScheduleFreeSGD, schedulefree.SGDScheduleFree, {"foreach"}),
    ],
)
def test_defaults_match_reference_packages(rule, reference, unsupported):
    opt = rule(np.zeros(1))
    for name, argument in inspect.signature(reference).parameters.items():
        assert name in {"params", *unsupported} or getattr(opt, name) == argument.default


@pytest.mark.parametrize(
    "settings",
    [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}, {"adjust_lr_fn": "spectral_unclamped"}],
)
def test_muon_matches_torch_within_bfloat16_error(settings, rng):
    params = [np.zeros(shape, np.float32) for shape in [(24, 24), (16, 70), (70, 16), (1, 9)]]
    reference = torch.optim.Muon(copy_to_tensors(params), 0.1, **settings)
    assert_steps_match(fastopt.Muon(params, 0.1, **settings), reference, rng, steps=10, tolerance=0.04)


@pytest.mark.parametrize(("shapes", "max_dimension"), [([(9, 9)], 100), ([(6, 20), (20, 6)], 10)])
def test_soap_matches_pytorch_optimizer(shapes, max_dimension, rng):
    # Its QR is in float32. The long side of a matrix has a null space, whose basis is arbitrary.
    params = create_random_arrays(rng, shapes)
    reference = pytorch_optimizer.SOAP(copy_to_tensors(params), max_precondition_dim=max_dimension)
    assert_steps_match(
        fastopt.SOAP(params, max_precond_dim=max_dimension), reference, rng, 45, tolerance=1e-6
    )
