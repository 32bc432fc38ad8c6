"""What torch's utilities and other libraries expect of an optimizer and of its state dict."""

import copy
import gc
import io
import pickle
import sys
import weakref

import pytest

from fastopt import schedules

torch = pytest.importorskip("torch")

from torch.optim import lr_scheduler  # noqa: E402
from torch_scenarios import (  # noqa: E402
    RULES,
    SHARED_RULES,
    assert_close,
    assert_equal,
    compute_gradients,
    create_model_and_optimizer,
    create_network,
    save_and_load,
    train_steps,
)

import fastopt.torch  # noqa: E402
from fastopt.torch._tensors import view_as_array  # noqa: E402

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("one_torch_thread")]

STATE_DTYPES = [None, "bfloat16", "int8"]


def create_stepped_optimizer(name="AdamW", library=fastopt.torch, dtype=torch.float32, **options):
    generator = torch.Generator().manual_seed(0)
    param = torch.randn(8, 64, generator=generator, dtype=dtype).requires_grad_()
    optimizer = getattr(library, name)([param], **options)
    for _ in range(2):
        param.grad = torch.randn(8, 64, generator=generator, dtype=dtype)
        optimizer.step()
    return param, optimizer


def test_module_globals_have_a_repr():
    modules = [module for name, module in sys.modules.items() if name.startswith("fastopt.torch.")]
    assert all("__name__" in repr(vars(module)) for module in modules)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.complex64])
def test_array_view_matches_numpy_and_keeps_tensor_alive(dtype):
    base = torch.randn(4, 5, 6, dtype=dtype)
    for tensor in (base, base[1:, ::2].permute(2, 0, 1), base[1, 2, 3], base[:0], base[0, 0].expand(3, 6)):
        array, expected = view_as_array(tensor), tensor.numpy()
        assert (array.dtype, array.shape, array.tolist()) == (
            expected.dtype,
            expected.shape,
            expected.tolist(),
        )
        assert not array.size or array.ctypes.data == tensor.data_ptr()
    array = view_as_array(torch.ones(3, dtype=dtype))
    reference = weakref.ref(array.base)
    gc.collect(0)
    assert reference() is not None
    del array
    assert reference() is None


def test_freed_gradient_storage_raises():
    param, optimizer = create_stepped_optimizer()
    param.grad.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage freed"):
        optimizer.step()


@pytest.mark.parametrize("state_dtype", STATE_DTYPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_steps_do_not_change_state_dict_during_save_or_through_views(dtype, state_dtype):
    _, optimizer = create_stepped_optimizer(dtype=dtype, state_dtype=state_dtype, ema_decay=0.5)
    expected = save_and_load(optimizer.state_dict())["state"]
    saved = optimizer.state_dict()
    views = {name: tensor.detach().view(tensor.shape) for name, tensor in saved["state"][0].items()}

    class SteppingFile(io.BytesIO):
        def write(self, data):
            optimizer.step()
            return super().write(data)

    torch.save(saved, file := SteppingFile())
    file.seek(0)
    assert optimizer.step_count > 3
    assert_equal(torch.load(file)["state"], expected)
    assert_equal(views, expected[0])


def assign_to_data(tensor):
    target = torch.zeros(tensor.shape)
    target.data = tensor
    return target


@pytest.mark.parametrize(
    "read",
    [
        assign_to_data,
        copy.deepcopy,
        torch.from_dlpack,
        torch.nn.Parameter,
        lambda tensor: torch.from_dlpack(torch.utils.dlpack.to_dlpack(tensor)),
        lambda tensor: torch.from_numpy(tensor.numpy()),
        lambda tensor: torch.empty(0).set_(tensor),
        lambda tensor: torch.empty(0).set_(tensor.untyped_storage()).view(tensor.shape),
        lambda tensor: tensor.share_memory_(),
        lambda tensor: tensor.to("cpu", copy=True),
    ],
)
def test_int8_state_entry_has_real_storage(read):
    param = torch.zeros(8, 64, requires_grad=True)
    param.grad = torch.full_like(param, 2.0)
    optimizer = fastopt.torch.Adam([param], betas=(0.75, 0.5), state_dtype="int8")
    optimizer.step()
    entry = optimizer.state_dict()["state"][0]["exp_avg"]
    assert_equal(read(entry.detach() if read is torch.nn.Parameter else entry), torch.full_like(param, 0.5))


@pytest.mark.parametrize("edit", [lambda tensor: tensor.zero_(), lambda tensor: tensor.numpy().fill(0)])
@pytest.mark.parametrize("transfer", [save_and_load, copy.deepcopy, dict])
def test_edit_of_int8_state_entry_is_saved_and_loaded(edit, transfer):
    _, optimizer = create_stepped_optimizer(state_dtype="int8")
    saved = optimizer.state_dict()
    edit(saved["state"][0]["exp_avg"])
    optimizer.load_state_dict(transfer(saved))
    assert not optimizer.state_dict()["state"][0]["exp_avg"].any()


@pytest.mark.parametrize("name", RULES)
def test_state_dict_groups_hold_live_values(name):
    _, optimizer = create_stepped_optimizer(name)
    assert optimizer.state_dict()["param_groups"] == [optimizer.param_groups[0] | {"params": [0]}]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SHARED_RULES)
@pytest.mark.parametrize("state_dtype", STATE_DTYPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_torch_loads_state_without_casting(name, state_dtype, dtype):
    options = {"momentum": 0.5} if name == "SGD" else {}
    param, optimizer = create_stepped_optimizer(name, dtype=dtype, state_dtype=state_dtype, **options)
    results = []
    for preserves_dtype in (False, True):
        param_copy = copy.deepcopy(param)
        torch_optimizer = getattr(torch.optim, name)([param_copy])
        torch_optimizer.load_state_dict(optimizer.state_dict())
        with torch.optim.preserve_state_dtype_on_load(preserves_dtype):
            torch_optimizer.load_state_dict(save_and_load(optimizer.state_dict()))
        torch_optimizer.param_groups[0]["foreach"] = preserves_dtype
        torch_optimizer.step()
        results.append(param_copy)
    assert_close(*results)
    assert not torch.equal(results[0], param)


def test_scalar_state_updated_by_torch_replaces_exact_value():
    param, optimizer = create_stepped_optimizer("NAdam")
    torch_optimizer = torch.optim.NAdam([param])
    torch_optimizer.load_state_dict(optimizer.state_dict())
    torch_optimizer.step()
    optimizer.load_state_dict(torch_optimizer.state_dict())
    assert optimizer.state[param]["mu_product"] == torch_optimizer.state[param]["mu_product"]


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("state_dtype", STATE_DTYPES)
def test_swapped_in_state_advances_and_live_state_does_not(name, state_dtype):
    options = {"state_dtype": state_dtype, "lr": 0.01 if name == "Rprop" else schedules.Cosine(0.01, 9)}
    (param, optimizer), (expected, reference) = (create_stepped_optimizer(name, **options) for _ in range(2))
    swapped_param, swapped_state = copy.deepcopy(param), optimizer.state_dict()
    with torch.optim.swap_in_optimizer_params_and_state(optimizer, {"weight": swapped_param}, swapped_state):
        optimizer.step()
    assert_equal(param, expected)
    reference.step()
    assert_equal(swapped_param, expected)
    for key, value in reference.state_dict()["state"][0].items():
        if torch.is_tensor(value):
            assert_equal(swapped_state["state"][0][key], value)
    optimizer.step()
    assert_equal(param, expected)


@pytest.mark.parametrize("zero_grad", [False, True])
def test_zero_tensor_gradient_matches_torch(zero_grad):
    results = []
    for library, options in ((fastopt.torch, {"zero_grad": zero_grad}), (torch.optim, {})):
        param, optimizer = create_stepped_optimizer(library=library)
        (param.grad,) = torch.autograd.grad(param.sgn().sum(), param)
        assert param.grad._is_zerotensor()
        optimizer.step(**options)
        results.append(param)
    assert_close(*results)


@pytest.mark.parametrize("state_dtype", STATE_DTYPES)
@pytest.mark.parametrize("name", ["NAdam", "ScheduleFreeAdamW"])
def test_inference_mode_creates_no_inference_tensors(name, state_dtype):
    param = torch.ones(8, 64, requires_grad=True)
    param.grad = torch.ones_like(param)
    optimizer = getattr(fastopt.torch, name)([param], state_dtype=state_dtype)
    with torch.inference_mode():
        optimizer.step()
        optimizer.eval()
        saved = optimizer.state_dict()
        values = [*saved["state"][0].values(), *optimizer.state[param].values()]
        optimizer.load_state_dict(saved)
    values += optimizer.state[param].values()
    assert not any(value.is_inference() for value in values if torch.is_tensor(value))


def test_nonfinite_error_names_parameter():
    model = create_network()
    optimizer = fastopt.torch.SGD(model.named_parameters())
    compute_gradients(model)
    model[3].bias.grad[0] = torch.nan
    with pytest.raises(FloatingPointError, match=r"gradient of 3\.bias has"):
        optimizer.step()
    assert not torch.equal(model[0].weight, create_network()[0].weight)


@pytest.mark.parametrize(
    ("dtype", "name"), [(torch.bfloat16, "bfloat16"), (torch.int8, "int8"), (torch.float32, None)]
)
def test_state_dtype_accepts_torch_dtype(dtype, name):
    param, optimizer = create_stepped_optimizer(state_dtype=dtype)
    assert_equal(param, create_stepped_optimizer(state_dtype=name)[0])
    param, optimizer = create_stepped_optimizer()
    optimizer.param_groups[0]["state_dtype"] = dtype
    optimizer.step()
    assert optimizer.state[param]["exp_avg"].dtype == dtype
    assert save_and_load(optimizer.state_dict())["param_groups"][0]["state_dtype"] == name


def test_muon_spectral_unclamped_matches_torch_and_loads_its_state():
    options = {"lr": 0.1, "adjust_lr_fn": "spectral_unclamped"}
    expected, reference = create_stepped_optimizer("Muon", torch.optim, **options)
    param, _ = create_stepped_optimizer("Muon", **options)
    optimizer = fastopt.torch.Muon([param])
    optimizer.load_state_dict(save_and_load(reference.state_dict()))
    optimizer.step()
    reference.step()
    assert_close(param, expected, rtol=0, atol=2e-3)  # torch orthogonalizes in bfloat16


def test_adafactor_lr_none_is_relative_step():
    options = {"paper_form": True, "relative_step": True}
    expected, _ = create_stepped_optimizer("Adafactor", lr=0.01, **options)
    assert_equal(create_stepped_optimizer("Adafactor", lr=None, **options)[0], expected)


@pytest.mark.parametrize(
    ("name", "package", "reference_name", "options", "keys"),
    [
        ("Prodigy", "prodigyopt", "Prodigy", {"d0": 0.01}, ["d", "d_max", "k"]),
        (
            "ScheduleFreeSGD",
            "schedulefree",
            "SGDScheduleFree",
            {"lr": 0.1, "warmup_steps": 4},
            ["scheduled_lr", "k"],
        ),
        (
            "ScheduleFreeAdamW",
            "schedulefree",
            "AdamWScheduleFree",
            {"warmup_steps": 4},
            ["scheduled_lr", "k"],
        ),
    ],
)
def test_logged_group_entries_match_reference_package(name, package, reference_name, options, keys):
    model, optimizer = create_model_and_optimizer(name, **options)
    reference_model, reference = create_model_and_optimizer(
        reference_name, pytest.importorskip(package), **options
    )
    getattr(reference, "train", bool)()
    for _ in range(8):
        for key in keys:
            assert optimizer.param_groups[0][key] == pytest.approx(reference.param_groups[0][key], rel=1e-6)
        train_steps(model, optimizer, 1)
        train_steps(reference_model, reference, 1)


@pytest.mark.parametrize("name", ["ScheduleFreeSGD", "ScheduleFreeAdamW"])
def test_one_cycle_momentum_keeps_schedule_free_average(name):
    """With a constant gradient, z is a sum of learning rates and x its weighted mean, for any momentum."""
    param = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    param.grad = -torch.ones_like(param)
    optimizer = getattr(fastopt.torch, name)([param])
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=30)
    lrs = []
    for _ in range(30):
        lrs.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
        optimizer.load_state_dict(save_and_load(optimizer.state_dict()))
    optimizer.eval()
    lrs = torch.tensor(lrs, dtype=torch.float64)
    weights = lrs.cummax(0).values ** 2
    assert_close(param[0], weights @ lrs.cumsum(0) / weights.sum())


@pytest.mark.parametrize("lr", [0.1, 0.03])  # the first is the schedule's current value
def test_assigning_lr_ends_schedule(lr):
    model, optimizer = create_model_and_optimizer("SGD", lr=schedules.Cosine(0.1, 4))
    reference_model, reference = create_model_and_optimizer("SGD", torch.optim, lr=lr)
    assert type(optimizer.param_groups[0]["lr"]) is float
    optimizer.param_groups[0]["lr"] = lr
    train_steps(model, optimizer)
    train_steps(reference_model, reference)
    assert optimizer.param_groups[0]["lr_schedule"] is None
    assert_close(model.state_dict(), reference_model.state_dict())


def test_schedule_survives_pickle_and_step_at_zero_lr():
    schedule = schedules.Warmup(schedules.Cosine(0.1, 9), 3)
    model, optimizer = pickle.loads(pickle.dumps(create_model_and_optimizer("SGD", lr=schedule)))
    group = optimizer.param_groups[0]
    lr, group["lr"] = group["lr"], 0.0
    train_steps(model, optimizer, 1)
    group["lr"] = lr
    assert_equal(model.state_dict(), create_network().state_dict())
    train_steps(model, optimizer)
    assert group["lr"] == schedule(4)


@pytest.mark.parametrize("moves_storage", [False, True])
def test_kept_ema_is_current_or_a_snapshot(moves_storage):
    dense, sparse = (torch.zeros(2, 1, requires_grad=True) for _ in range(2))
    optimizer = fastopt.torch.SGD([dense, sparse], 1.0, maximize=True, ema_decay=0.5)
    dense.grad, sparse.grad = torch.ones(2, 1), torch.tensor([[1.0], [0.0]]).to_sparse(1)
    optimizer.step()
    kept_dense, kept_sparse = optimizer.ema_params
    if moves_storage:
        dense.share_memory_()
    dense.grad = None
    optimizer.step()
    assert (kept_dense.tolist(), kept_sparse.tolist()) == ([[0.75], [0.75]], [[0.5], [0.0]])
    assert optimizer.ema_params[1].tolist() == [[1.25], [0.0]]
