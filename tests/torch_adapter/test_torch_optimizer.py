"""The torch optimizers against `torch.optim` and the core: results, state dicts, edits and errors."""

import copy
import inspect
import pickle
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import fastopt
from fastopt import schedules
from subprocesses import run_script

torch = pytest.importorskip("torch")
schedulefree = pytest.importorskip("schedulefree")

from torch import nn  # noqa: E402
from torch.optim import lr_scheduler  # noqa: E402
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook  # noqa: E402
from torch_scenarios import (  # noqa: E402
    RULES,
    SHARED_RULES,
    assert_close,
    assert_equal,
    assert_matches_torch,
    compute_gradients,
    create_model_and_optimizer,
    create_network,
    save_and_load,
    train_steps,
)

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("one_torch_thread")]

VARIANTS = [
    *((name, {}) for name in SHARED_RULES if name != "Muon"),
    *(
        (name, {"weight_decay": 0.1, "maximize": True})
        for name in SHARED_RULES
        if name not in ("Muon", "Rprop")
    ),
    ("ASGD", {"t0": 3}),
    ("Adam", {"amsgrad": True, "betas": [0.8, 0.9]}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("RMSprop", {"momentum": 0.5, "centered": True}),
    ("Adagrad", {"initial_accumulator_value": 0.3, "lr_decay": 0.1}),
]


@pytest.mark.parametrize("name", RULES)
def test_defaults_match_core(name):
    defaults = getattr(fastopt, name)._defaults
    assert {key: create_model_and_optimizer(name)[1].defaults[key] for key in defaults} == defaults
    assert fastopt.torch.adapt(getattr(fastopt, name)) is getattr(fastopt.torch, name)


@pytest.mark.parametrize("name", SHARED_RULES)
def test_signature_matches_torch(name):
    actual, expected = (
        inspect.signature(getattr(library, name)).parameters for library in (fastopt.torch, torch.optim)
    )
    for index, (key, argument) in enumerate(expected.items()):
        assert actual[key].default == argument.default
        if argument.kind is argument.POSITIONAL_OR_KEYWORD:
            assert (list(actual)[index], actual[key].kind) == (key, argument.kind)


@pytest.mark.parametrize(("name", "arguments"), VARIANTS, ids=str)
@pytest.mark.parametrize("order", ["fastopt", "fastopt, then torch", "torch, then fastopt"])
def test_results_and_state_dicts_match_torch(name, arguments, order):
    reference, torch_optimizer = create_model_and_optimizer(name, torch.optim, **arguments)
    train_steps(reference, torch_optimizer, 7)
    train_steps(reference, torch_optimizer)
    first, second = (
        torch.optim if "torch" in order.split(",")[index] else fastopt.torch for index in (0, -1)
    )
    model, optimizer = create_model_and_optimizer(name, first, **arguments)
    train_steps(model, optimizer, 7)
    resumed = getattr(second, name)(model.parameters(), lr=7.0)
    resumed.load_state_dict(save_and_load(optimizer.state_dict()))
    train_steps(model, resumed)
    assert_close(model.state_dict(), reference.state_dict())
    for key, entry in torch_optimizer.state_dict()["state"].items():
        assert_close(
            {
                slot: torch.as_tensor(resumed.state_dict()["state"][key][slot]).to(entry[slot])
                for slot in entry
            },
            entry,
        )


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize(
    "options", [{}, {"clip_norm": 0.1, "ema_decay": 0.9, "state_dtype": "bfloat16", "bounds": (-0.3, 0.3)}]
)
def test_every_rule_matches_core_and_resumes_exactly(name, options):
    options = options | {"lr": 0.01 if name == "Rprop" else schedules.Cosine(0.01, 9)}
    if name.startswith(("ASGD", "ScheduleFree")):
        options.pop("bounds", None)
    model, optimizer = create_model_and_optimizer(name, dtype=torch.float32, **options)
    arrays = [param.detach().numpy().copy() for param in model.parameters()]
    core = getattr(fastopt, name)(arrays, **options)
    for step in range(6):
        if step == 3:
            saved = save_and_load(optimizer.state_dict())
            optimizer = getattr(fastopt.torch, name)(model.parameters())
            optimizer.load_state_dict(saved)
        train_steps(model, optimizer, 1)
        core.step([param.grad.numpy() for param in model.parameters()])
    assert_equal(list(model.parameters()), list(map(torch.from_numpy, arrays)))
    assert_equal(optimizer.ema_params, list(map(torch.from_numpy, core.ema_params or arrays)))
    assert (optimizer.step_count, optimizer.grad_norm) == (6, core.grad_norm)


@pytest.mark.parametrize("libraries", [(fastopt.torch, torch.optim), (torch.optim, fastopt.torch)])
def test_muon_exchanges_state_dicts_with_torch(libraries):
    def run_muon(first, second):
        param, generator = torch.zeros(6, 9, requires_grad=True), torch.Generator().manual_seed(0)
        optimizer = first.Muon([param], 0.1, 0.2, 0.8)
        for step in range(6):
            if step == 3:
                saved, optimizer = save_and_load(optimizer.state_dict()), second.Muon([param])
                optimizer.load_state_dict(saved)
            param.grad = torch.randn(6, 9, generator=generator)
            optimizer.step()
        return param

    assert_close(
        run_muon(*libraries), run_muon(torch.optim, torch.optim), rtol=0, atol=0.01
    )  # torch's is in bfloat16


@pytest.mark.parametrize("name", ["ScheduleFreeAdamW", "ScheduleFreeSGD"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_schedule_free_rules_switch_modes_and_resume_in_either(name, dtype):
    reference, uninterrupted = create_model_and_optimizer(name, dtype=dtype, lr=0.05)
    model, optimizer = create_model_and_optimizer(name, dtype=dtype, lr=0.05)
    train_steps(reference, uninterrupted)
    train_steps(model, optimizer)
    optimizer.eval()
    assert not torch.equal(model[0].weight, reference[0].weight)
    resumed = getattr(fastopt.torch, name)(model.parameters())
    resumed.load_state_dict(save_and_load(optimizer.state_dict()))
    assert not resumed.training
    with pytest.raises(RuntimeError, match=r"train\(\)"):
        resumed.step()
    resumed.train()
    assert "train_point" not in resumed.state[model[0].weight]
    train_steps(reference, uninterrupted)
    train_steps(model, resumed)
    assert_equal(model.state_dict(), reference.state_dict())


def test_copy_keeps_evaluation_weights_that_are_restored_in_train_mode():
    def train_model(model, opt):
        for _ in range(3):
            opt.zero_grad()
            model(torch.ones(4)).square().sum().backward()
            opt.step()

    model = torch.nn.Linear(4, 2)
    opt = fastopt.torch.ScheduleFreeAdamW(model.parameters(), lr=0.1)
    train_model(model, opt)
    opt.eval()
    best_weights = copy.deepcopy(model.state_dict())
    opt.train()
    model, opt = copy.deepcopy((model, opt))
    opt.add_param_group({"params": [torch.ones(5, requires_grad=True)]})
    train_model(model, opt)
    model.load_state_dict(best_weights)
    opt.eval()
    torch.testing.assert_close(model.state_dict(), best_weights, rtol=0, atol=0)


def test_eval_weights_match_schedulefree():
    def run_scenario(library):
        model = create_network()
        build = schedulefree.AdamWScheduleFree if library is torch.optim else library.ScheduleFreeAdamW
        optimizer = build(model.parameters(), 0.05)
        optimizer.train()
        train_steps(model, optimizer, 5)
        optimizer.eval()
        return model

    assert_matches_torch(run_scenario)


@pytest.mark.parametrize("name", RULES)
def test_sparse_gradient_matches_dense(name):
    def run_scenario(sparse):
        table = nn.Embedding.from_pretrained(torch.eye(4, 3) + 1, freeze=False, sparse=sparse)
        optimizer = getattr(fastopt.torch, name)(table.parameters(), weight_decay=0.0)
        for _ in range(2):
            optimizer.zero_grad()
            table(torch.tensor([1, 3, 1])).square().sum().backward()
            optimizer.step()
        return table.weight

    assert_close(run_scenario(True), run_scenario(False))


def test_load_preserves_plateau_schedule_identity():
    plateau = schedules.ReduceOnPlateau(0.1)
    _, optimizer = create_model_and_optimizer(lr=plateau)
    optimizer.load_state_dict(save_and_load(optimizer.state_dict()))
    assert optimizer.param_groups[0]["lr_schedule"] is plateau
    optimizer.param_groups[0]["lr_schedule"].update(3.0)
    assert plateau.best == 3.0


def test_load_requires_same_lr_function():
    def halve_lr(step):
        return 0.5**step

    saved = save_and_load(create_model_and_optimizer(lr=halve_lr)[1].state_dict())
    with pytest.raises(ValueError, match="halve_lr"):
        create_model_and_optimizer()[1].load_state_dict(saved)
    _, optimizer = create_model_and_optimizer(lr=halve_lr)
    optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["lr_schedule"] is halve_lr
    _, other = create_model_and_optimizer(lr=lambda step: 0.3)
    with pytest.raises(ValueError, match="an edit of lr"):
        other.load_state_dict(saved)
    saved["param_groups"][0]["lr"] = other.param_groups[0]["lr_schedule"]
    other.load_state_dict(saved)
    assert other.param_groups[0]["lr_schedule"](5) == 0.3


@pytest.mark.parametrize("name", ["Adam", "SGD", "RMSprop"])
@pytest.mark.parametrize("tensor_lr", [False, True])
@pytest.mark.parametrize(
    "schedule",
    [partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=10), partial(lr_scheduler.StepLR, step_size=2)],
)
def test_schedulers_match_torch(name, tensor_lr, schedule):
    def run_scenario(library):
        model, optimizer = create_model_and_optimizer(
            name, library, lr=torch.tensor(0.01, dtype=torch.float64) if tensor_lr else 0.01
        )
        train_steps(model, optimizer, 8, schedule(optimizer))
        return model

    assert_matches_torch(run_scenario)


def test_adabound_base_lr_ignores_warmup():
    model, optimizer = create_model_and_optimizer("AdaBound", lr=0.02)
    train_steps(model, optimizer, 3, lr_scheduler.LambdaLR(optimizer, lambda step: step / 10))
    assert optimizer.param_groups[0]["base_lr"] == 0.02


def test_added_groups_and_unfrozen_layers_match_torch():
    def run_scenario(library):
        model = create_network()
        model[0].bias.requires_grad_(False)
        optimizer = library.AdamW([{"params": model[0].parameters(), "lr": 0.1}, {"params": []}], 0.01)
        train_steps(model, optimizer)
        assert len(optimizer.state) == 1
        optimizer.add_param_group({"params": model[3].parameters(), "weight_decay": 0.5})
        train_steps(model, optimizer)
        model[0].bias.requires_grad_(True)
        model[0].weight.requires_grad_(False)
        train_steps(model, optimizer)
        return model

    assert_matches_torch(run_scenario)


def test_step_count_is_per_parameter():
    def run_scenario(library):
        model, optimizer = create_model_and_optimizer("Adam", library)
        optimizer.step()
        for step in range(5):
            compute_gradients(model)
            if step % 2 == 0:
                model[3].bias.grad = None
            optimizer.step()
            assert (model[3].bias in optimizer.state) == (step > 0)
        assert optimizer.state[model[3].bias]["step"] == 2
        return model

    assert_matches_torch(run_scenario)


def replace_data(model, _):
    for param in model.parameters():
        param.data = param.data.clamp(-0.2, 0.2)


def transpose_data(model, _):
    model[0].weight.data = model[0].weight.data.transpose(2, 3)


def replace_moment(model, optimizer):
    optimizer.state[model[0].weight]["exp_avg"] = torch.ones(2, 2, 2, 3, dtype=torch.float64).permute(
        3, 2, 1, 0
    )


def share_state(_, optimizer):
    for entry in optimizer.state.values():
        entry["exp_avg"].share_memory_().mul_(2)


def replace_parameter(model, optimizer):
    new = nn.Parameter(model[0].weight.detach() * 2)
    optimizer.state[new] = optimizer.state.pop(model[0].weight)
    optimizer.param_groups[0]["params"][0] = model[0].weight = new


EDITS = {
    "data replaced": replace_data,
    "storage grown": lambda model, _: [
        item.data.resize_(item.untyped_storage().nbytes()) for p in model.parameters() for item in (p, p.grad)
    ],
    "torch's groups": lambda model, optimizer: setattr(
        optimizer, "param_groups", torch.optim.Adam(model.parameters(), lr=0.02).param_groups
    ),
    "data transposed": transpose_data,
    "shared memory": lambda model, _: model.share_memory(),
    "channels last": lambda model, _: model.to(memory_format=torch.channels_last),
    "flat vector": lambda model, _: nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(model.parameters()), model.parameters()
    ),
    "parameter replaced": replace_parameter,
    "state cleared": lambda _, optimizer: optimizer.state.clear(),
    "state replaced": lambda _, optimizer: setattr(optimizer, "state", defaultdict(dict)),
    "moment replaced": replace_moment,
    "state shared": share_state,
    "state zeroed": lambda model, optimizer: [
        item.zero_() for item in optimizer.state[model[0].bias].values()
    ],
    "foreign entry": lambda model, optimizer: optimizer.state[model[0].bias].update(note="kept"),
    "foreign key": lambda _, optimizer: optimizer.state.update(epoch=3),
    "settings": lambda _, optimizer: optimizer.param_groups[0].update(eps=0.1, weight_decay=0.2),
}


@pytest.mark.parametrize("edit", EDITS)
def test_edits_between_steps_match_torch(edit):
    def run_scenario(library):
        model, optimizer = create_model_and_optimizer("Adam", library, lr=0.01)
        for _ in range(3):
            train_steps(model, optimizer)
            EDITS[edit](model, optimizer)
        train_steps(model, optimizer)
        optimizer.load_state_dict(save_and_load(optimizer.state_dict()))
        train_steps(model, optimizer)
        return model

    assert_matches_torch(run_scenario)


def test_state_enabled_later_is_saved():
    model, optimizer = create_model_and_optimizer("SGD")
    train_steps(model, optimizer)
    optimizer.param_groups[0]["momentum"] = 0.9
    train_steps(model, optimizer, 1)
    assert_equal(optimizer.state_dict()["state"][0]["momentum_buffer"], model[0].weight.grad)


def test_dtype_change_preserves_state():
    model, optimizer = create_model_and_optimizer(dtype=torch.float32)
    reference, torch_optimizer = create_model_and_optimizer("Adam", torch.optim)
    train_steps(model, optimizer)
    train_steps(model.double(), optimizer)
    train_steps(reference, torch_optimizer)
    train_steps(reference, torch_optimizer)
    assert_close(model.state_dict(), reference.state_dict())


def test_lazy_modules_and_frozen_tensors_of_any_dtype():
    layer, frozen = nn.LazyLinear(2), nn.Parameter(torch.ones(2, dtype=torch.uint8), requires_grad=False)
    optimizer = fastopt.torch.SGD([*layer.parameters(), frozen], lr=1.0)
    layer(torch.ones(3)).sum().backward()
    expected = layer.weight.detach() - 1
    optimizer.step()
    assert_equal(layer.weight, expected)


@pytest.mark.parametrize(
    ("fastopt_class", "torch_class"),
    [
        (fastopt.torch.SGD, torch.optim.SGD),
        (fastopt.torch.Momentum, partial(torch.optim.SGD, momentum=0.9)),
        (fastopt.torch.Adagrad, torch.optim.Adagrad),
        (partial(fastopt.torch.Adam, eps_hat=True), torch.optim.SparseAdam),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_sparse_embeddings_match_torch(fastopt_class, torch_class):
    def run_scenario(library):
        torch.manual_seed(0)
        table = nn.Embedding(6, 3, sparse=True, dtype=torch.float64)
        optimizer = (torch_class if library is torch.optim else fastopt_class)(table.parameters(), lr=0.1)
        for rows in ([1, 4, 1], [0, 4], [], [5]):
            optimizer.zero_grad()
            table(torch.tensor(rows, dtype=torch.long)).square().sum().backward()
            optimizer.step()
        return table

    assert_matches_torch(run_scenario)


@pytest.mark.parametrize("name", ["Momentum", "Adam"])
def test_zero_grad_option_removes_sparse_rows(name):
    def train_embedding(in_step):
        table = nn.Embedding.from_pretrained(torch.ones(6, 3), freeze=False, sparse=True)
        optimizer = getattr(fastopt.torch, name)(table.parameters(), lr=0.1)
        for rows in ([1, 4, 1], [0, 4], [5]):
            table(torch.tensor(rows)).square().sum().backward()
            optimizer.step(zero_grad=in_step)
            if not in_step:
                optimizer.zero_grad()
        return table.weight

    assert_equal(train_embedding(True), train_embedding(False))


def test_strided_parameter_with_transposed_gradient():
    base = torch.ones(4, 3)
    param = nn.Parameter(base[::2])
    param.grad = torch.arange(6.0).reshape(3, 2).T
    fastopt.torch.Momentum([param], lr=1.0).step()
    assert_equal([base[::2], base[1::2]], [1 - param.grad, torch.ones(2, 3)])


@pytest.mark.parametrize("count", [2**24, 2**31])
def test_step_count_exceeds_float32_precision(count):
    model, optimizer = create_model_and_optimizer("Adam")
    train_steps(model, optimizer)
    saved = optimizer.state_dict()
    saved["state"][0]["step"] = torch.tensor(float(count))
    optimizer.load_state_dict(saved)
    optimizer.step()
    assert optimizer.state_dict()["state"][0]["step"].item() == count + 1


def test_gradients_with_a_graph_or_sparse_in_every_axis():
    first, second = (torch.ones(2, 2, requires_grad=True) for _ in range(2))
    first.grad, second.grad = first * 2, torch.eye(2).to_sparse()
    fastopt.torch.SGD([first, second], lr=1.0).step()
    assert_equal([first, second], [-torch.ones(2, 2), 1 - torch.eye(2)])


def test_closure_and_step_options():
    model, optimizer = create_model_and_optimizer("SGD", lr=0.2)
    reference, torch_optimizer = create_model_and_optimizer("SGD", torch.optim, lr=0.1)
    with torch.no_grad():
        loss = optimizer.step(lambda: compute_gradients(model), grad_scale=0.5, zero_grad=True)
    assert loss == torch_optimizer.step(lambda: compute_gradients(reference))
    assert_close(model.state_dict(), reference.state_dict())
    assert not model[0].weight.grad.any()


def test_step_increments_version_of_updated_parameters_only():
    stepped, idle = (torch.ones(2, requires_grad=True) for _ in range(2))
    stepped.grad = torch.ones(2)
    stale, valid = stepped.square().sum(), idle.square().sum()
    fastopt.torch.Adam([stepped, idle]).step()
    valid.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


class StepOverridingAdam(fastopt.torch.Adam):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("optimizer_class", [fastopt.torch.Adam, StepOverridingAdam])
def test_each_hook_runs_once(optimizer_class):
    model = create_network()
    optimizer = optimizer_class(model.parameters())
    for register in (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
    ):
        calls = []
        with register(lambda *arguments, calls=calls: calls.append(arguments)):
            train_steps(model, optimizer, 1)
        assert calls == [(optimizer, (optimizer,), {})]
    assert optimizer.step_count == 4


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_profiler_records_step():
    with torch.profiler.profile() as profile:
        train_steps(*create_model_and_optimizer(), 1)
    assert "Optimizer.step#Adam.step" in [event.name for event in profile.events()]


def test_step_inside_compiled_function():
    def run_scenario(library):
        model, optimizer = create_model_and_optimizer("Adam", library)
        step = optimizer.step if library is torch.optim else torch.compile(optimizer.step, backend="eager")
        for _ in range(3):
            compute_gradients(model)
            step()
        return model

    assert_matches_torch(run_scenario)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
def test_copy_trains_independently(duplicate, state_dtype):
    model, optimizer = create_model_and_optimizer("NAdam", state_dtype=state_dtype)
    train_steps(model, optimizer)
    before = copy.deepcopy(model.state_dict())
    model_copy, optimizer_copy = duplicate((model, optimizer))
    train_steps(model_copy, optimizer_copy)
    assert_equal(model.state_dict(), before)
    train_steps(model, optimizer)
    assert_equal(model.state_dict(), model_copy.state_dict())
    assert optimizer_copy.step_count == 6


def test_state_dict_shares_no_memory():
    model, optimizer = create_model_and_optimizer()
    train_steps(model, optimizer)
    saved = optimizer.state_dict()
    expected = copy.deepcopy(saved["state"])
    train_steps(model, optimizer)
    optimizer.load_state_dict(saved)
    train_steps(model, optimizer)
    assert_equal(saved["state"], expected)


def test_torch_step_on_loaded_state_dict_leaves_source_unchanged():
    model, optimizer = create_model_and_optimizer()
    train_steps(model, optimizer)
    expected = save_and_load(optimizer.state_dict())["state"]
    model_copy, torch_optimizer = create_model_and_optimizer("Adam", torch.optim)
    torch_optimizer.load_state_dict(optimizer.state_dict())
    train_steps(model_copy, torch_optimizer)
    assert_equal(optimizer.state_dict()["state"], expected)


def test_schedulefree_state_dict_is_rejected():
    weight = torch.ones(3, requires_grad=True)
    torch_optimizer, weight.grad = schedulefree.SGDScheduleFree([weight]), torch.ones(3)
    torch_optimizer.train()
    torch_optimizer.step()
    with pytest.raises(ValueError, match="holds z"):
        fastopt.torch.ScheduleFreeSGD([weight]).load_state_dict(torch_optimizer.state_dict())


def test_loading_torch_state_dict_preserves_options():
    _, optimizer = create_model_and_optimizer(clip_norm=2.0)
    optimizer.load_state_dict(create_model_and_optimizer("Adam", torch.optim, lr=0.5)[1].state_dict())
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["clip_norm"]) == (0.5, 2.0)


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("SGD", None, "no betas"),
        ("NAdam", None, "mu_product"),
        ("Adamax", None, "exp_inf"),
        ("Adam", lambda saved: saved["state"][3].pop("exp_avg_sq"), "lacks exp_avg_sq"),
        ("Adam", lambda saved: saved["state"][3].update(exp_avg=torch.ones(1)), r"params\[0\]\[3\].*shape"),
        ("Adam", lambda saved: saved["param_groups"][0].update(lr=-1), "lr must be"),
        ("Adam", lambda saved: saved["param_groups"][0]["params"].pop(), "number or size"),
        ("Adam", lambda saved: saved["fastopt"].update(format=4), "upgrade"),
        ("Adam", dict.clear, "lacks the entry"),
    ],
)
def test_invalid_state_dict_changes_nothing(name, corrupt, message):
    source = create_model_and_optimizer(name)
    train_steps(*source)
    saved = source[1].state_dict()
    if corrupt:
        corrupt(saved)
    model, optimizer = create_model_and_optimizer(lr=0.1)
    train_steps(model, optimizer, 1)
    before = optimizer.state_dict()
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_equal(optimizer.state_dict()["state"], before["state"])
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ({"params": torch.ones(2, device="meta", requires_grad=True)}, r"params\[1\]\[0\] is on meta"),
        ({"params": torch.ones(2).to(torch.float8_e5m2).requires_grad_()}, "torch.float8_e5m2"),
        ({"params": [], "betas": (1, 0.9)}, "betas"),
        ({"params": [], "clip_norm": 1}, "whole optimizer"),
        ({"params": [], "differentiable": True}, "differentiable"),
    ],
)
def test_invalid_group_is_rejected(group, message):
    _, optimizer = create_model_and_optimizer(foreach=True, fused=True, capturable=True)
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.add_param_group(group)
    assert len(optimizer.param_groups) == 1


def test_invalid_edit_raises_and_can_be_reverted():
    with pytest.raises(TypeError, match="no hyperparameter 'beta'"):
        create_model_and_optimizer(beta=0.9)
    model, optimizer = create_model_and_optimizer()
    train_steps(model, optimizer, 1)
    optimizer.param_groups[0]["lr"] = -1
    with pytest.raises(ValueError, match="lr must be"):
        optimizer.step()
    optimizer.param_groups[0]["lr"] = 0.1
    model.to(torch.float8_e5m2)
    with pytest.raises(TypeError, match="float8"):
        optimizer.step()
    train_steps(model.double(), optimizer, 1)
    assert optimizer.state[model[0].bias]["step"] == 2


def test_nonfinite_gradients():
    model, optimizer = create_model_and_optimizer(nonfinite="skip")
    compute_gradients(model)
    model[3].bias.grad[0] = torch.nan
    optimizer.step()
    assert (optimizer.step_count, optimizer.skipped_steps) == (0, 1)
    assert_equal(model.state_dict(), create_network().state_dict())
    optimizer.param_groups[0]["nonfinite"] = "raise"
    with pytest.raises(FloatingPointError, match=r"params\[0\]\[3\]"):
        optimizer.step()
    assert model[3].bias.isfinite().all()


def run_large_optimizer(steps, call=lambda step, steps: [step() for _ in range(steps)]):
    param = torch.zeros(300_001, requires_grad=True)
    param.grad = torch.linspace(-1, 1, len(param))
    call(fastopt.torch.Adam([param]).step, steps)
    return param


def test_result_is_independent_of_threads(set_threads):
    set_threads(1)
    expected = run_large_optimizer(20)
    set_threads(4)
    torch.set_num_threads(3)
    assert_equal(run_large_optimizer(20), expected)
    with ThreadPoolExecutor(2) as pool:
        assert_equal(
            run_large_optimizer(20, lambda step, steps: list(pool.map(step, [None] * steps))), expected
        )
    assert (torch.full([300_000], 1e-38) / 4).count_nonzero() == 300_000  # torch's threads keep subnormals


FORK_SCRIPT = """
import os, signal, torch, fastopt.torch
fastopt.set_num_threads(2)
torch.set_num_threads(2)
param = torch.zeros(5_000_000, requires_grad=True)
param.grad = torch.ones_like(param)
optimizer = fastopt.torch.SGD([param], lr=1.0)
optimizer.step()
if not os.fork():
    signal.alarm(20)
    optimizer.step()
    os._exit(int(param.detach().numpy().max() != -2))
assert os.wait()[1] == 0
"""


@pytest.mark.slow
def test_forked_child_can_step():
    run_script(FORK_SCRIPT)


class ClippedNAdam(fastopt.NAdam):
    def __init__(self, params, lr=0.05, limit=0.1, **options):
        super().__init__(params, lr, clip_value=limit, **options)


class AdaptedSubclass(fastopt.torch.adapt(ClippedNAdam)):
    pass


@pytest.mark.parametrize("adapted", [fastopt.torch.adapt(ClippedNAdam), AdaptedSubclass])
def test_adapted_class_trains_and_pickles(adapted):
    assert pickle.loads(pickle.dumps(adapted)) is adapted
    model = create_network()
    optimizer = adapted(model.parameters(), 0.02, 0.01, weight_decay=0.1, foreach=False)
    train_steps(model, optimizer)
    model, optimizer = pickle.loads(pickle.dumps((model, optimizer)))
    train_steps(model, optimizer)
    reference, reference_optimizer = create_model_and_optimizer(
        "NAdam", lr=0.02, clip_value=0.01, weight_decay=0.1
    )
    train_steps(reference, reference_optimizer)
    train_steps(reference, reference_optimizer)
    assert type(optimizer) is adapted
    assert_equal(model.state_dict(), reference.state_dict())


def test_adapt_rejects_unsupported_classes():
    class Stepping(fastopt.Adam):
        def step(self, grads, **options):
            super().step(grads, **options)

    with pytest.raises(TypeError, match="overrides step"):
        fastopt.torch.adapt(Stepping)
    with pytest.raises(TypeError, match="subclass of fastopt"):
        fastopt.torch.adapt(torch.optim.Adam)


@pytest.mark.parametrize("source", [torch.optim, fastopt.torch])
def test_adamw_keeps_decoupled_decay_after_loading_adam_state(source):
    param = torch.tensor([2.0], dtype=torch.float64, requires_grad=True)
    param.grad = torch.zeros_like(param)
    optimizer = fastopt.torch.AdamW([param])
    optimizer.load_state_dict(source.Adam([param], lr=0.1, weight_decay=0.1).state_dict())
    optimizer.step()
    assert param.item() == pytest.approx(1.98)


def test_load_restores_disabled_options():
    model, optimizer = create_model_and_optimizer("SGD", momentum=0.9)
    train_steps(model, optimizer)
    saved = save_and_load(optimizer.state_dict())
    optimizer.param_groups[0]["clip_norm"] = 1.0
    train_steps(model, optimizer)
    optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["clip_norm"] is None
    assert optimizer.step_count == optimizer.state[model[0].bias]["step"] == 3


@pytest.mark.parametrize("pair", [tuple, list, torch.stack])
def test_in_place_edits_of_settings_apply(pair):
    betas = pair([torch.tensor(0.75), torch.tensor(0.875)])
    decay = torch.tensor(0.25)
    model, optimizer = create_model_and_optimizer(betas=betas, weight_decay=decay)
    reference, torch_optimizer = create_model_and_optimizer(
        "Adam", torch.optim, betas=(0.75, 0.875), weight_decay=0.25
    )
    for _ in range(2):
        train_steps(model, optimizer)
        train_steps(reference, torch_optimizer)
        betas[0].fill_(0.5)
        decay.fill_(0.125)
        torch_optimizer.param_groups[0].update(betas=(0.5, 0.875), weight_decay=0.125)
    assert_close(model.state_dict(), reference.state_dict())


def test_per_element_bounds_and_lr_scale():
    param, scale = torch.zeros(3, requires_grad=True), torch.tensor([1.0, 2.0, 0.0])
    param.grad = torch.ones(3)
    optimizer = fastopt.torch.SGD([param], 1.0, bounds=(torch.tensor([-0.5, -9, -9]), None), lr_scale=scale)
    optimizer.step()
    assert param.tolist() == [-0.5, -2, 0]
    scale[2] = 3
    optimizer.step()
    assert param.tolist() == [-0.5, -4, -3]
    resumed = fastopt.torch.SGD([param])
    resumed.load_state_dict(save_and_load(optimizer.state_dict()))
    resumed.step()
    resumed.param_groups[0]["lr_scale"] = 0.0
    resumed.step()
    assert param.tolist() == [-0.5, -6, -6]


def test_scheduled_lr_is_float_and_rejects_torch_scheduler():
    schedule = schedules.Cosine(0.1, 9)
    model, optimizer = create_model_and_optimizer(lr=schedule)
    train_steps(model, optimizer)
    assert optimizer.param_groups[0]["lr"] == schedule(3)
    optimizer.step_count = 1
    assert optimizer.param_groups[0]["lr"] == schedule(1)
    lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)
    with pytest.raises(TypeError, match="LambdaLR"):
        optimizer.step()
    train_steps(*create_model_and_optimizer(lr=[0.1, 0.2, 0.3].__getitem__), 3)


@pytest.mark.parametrize("read", ["ema_params", "state", "state_dict", "copy", "after a move"])
def test_ema_of_omitted_rows_advances(read):
    table = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    optimizer = fastopt.torch.SGD(table.parameters(), 1.0, maximize=True, ema_decay=0.5)
    for row in range(3):
        optimizer.zero_grad()
        table(torch.tensor([row])).sum().backward()
        optimizer.step()
    if read == "after a move":
        table.weight.share_memory_()
    ema = {
        "state": lambda: optimizer.state[table.weight]["ema"],
        "state_dict": lambda: optimizer.state_dict()["state"][0]["ema"],
        "copy": lambda: copy.deepcopy(optimizer).ema_params[0],
    }.get(read, lambda: optimizer.ema_params[0])()
    assert ema.flatten().tolist() == pytest.approx([0.875, 0.75, 0.5])


HOGWILD_SCRIPT = """
import multiprocessing, sys, torch, fastopt.torch
torch.set_num_threads(1)
param = torch.zeros(3, dtype=torch.float64).share_memory_().requires_grad_()
param.grad = torch.ones_like(param)
optimizer = fastopt.torch.NAdam([param])
if sys.argv[1] == "manual":
    optimizer.step()
    for tensor in optimizer.state[param].values():
        tensor.share_memory_()
else:
    optimizer.share_memory()
    optimizer.step()
for _ in range(2):
    child = multiprocessing.get_context("fork").Process(target=lambda: [optimizer.step() for _ in range(50)])
    child.start()
    child.join()
assert optimizer.state[param]["step"] == 101
alone = torch.zeros_like(param, requires_grad=True)
alone.grad = param.grad
reference = fastopt.torch.NAdam([alone])
for _ in range(101):
    reference.step()
assert torch.equal(param, alone)
"""


@pytest.mark.parametrize("method", ["manual", "share_memory"])
@pytest.mark.slow
def test_hogwild_shares_state_and_counters(method):
    run_script(HOGWILD_SCRIPT, method)
