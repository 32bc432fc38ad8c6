"""16-bit and complex parameters and low-precision state, through the torch adapter."""

import copy
import io
import pickle

import pytest

import fastopt

torch = pytest.importorskip("torch")

from torch_scenarios import SHARED_RULES, assert_close, assert_equal, save_and_load  # noqa: E402

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("one_torch_thread")]
DTYPES_16_BIT = [torch.bfloat16, torch.float16]


def create_params(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    values = [
        torch.randn(shape, generator=generator, dtype=dtype) for shape in [(9, 300), (40, 12), (7,), ()]
    ]
    values[1] = values[1].T
    return [item.requires_grad_() for item in values]


def run_steps(optimizer, steps=range(3), rounded_to=None):
    params = optimizer.param_groups[0]["params"]
    for step in steps:
        generator = torch.Generator().manual_seed(step + 1)
        for param in params:
            grad = torch.randn(param.shape, generator=generator, dtype=rounded_to or param.dtype)
            param.grad = grad.to(param.dtype)
        optimizer.step()
    return params


@pytest.mark.parametrize("dtype", DTYPES_16_BIT)
def test_16_bit_parameters_lose_no_update(dtype):
    float32_params = [item.detach().float().requires_grad_() for item in create_params(dtype)]
    expected = run_steps(torch.optim.AdamW(float32_params, lr=1e-4, weight_decay=1.0), range(100), dtype)
    optimizer = fastopt.torch.AdamW(create_params(dtype), lr=1e-4, weight_decay=1.0)
    for param, reference in zip(run_steps(optimizer, range(100)), expected, strict=True):
        assert_close(param.float(), reference, rtol=torch.finfo(dtype).eps * 0.51, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, *DTYPES_16_BIT])
@pytest.mark.parametrize("state_dtype", [None, "bfloat16", "int8"])
@pytest.mark.parametrize(("name", "rounding"), [("AdamW", "compensated"), ("Momentum", "stochastic")])
def test_every_dtype_resumes_exactly(dtype, state_dtype, name, rounding):
    def create_optimizer():
        options = {"state_dtype": state_dtype, "param_rounding": rounding, "ema_decay": 0.9}
        return getattr(fastopt.torch, name)(create_params(dtype), **options)

    uninterrupted, first = create_optimizer(), create_optimizer()
    run_steps(uninterrupted, range(6))
    params = run_steps(first)
    resumed = getattr(fastopt.torch, name)(copy.deepcopy(params))
    resumed.load_state_dict(save_and_load(first.state_dict()))
    for item in (resumed, pickle.loads(pickle.dumps(first))):
        assert_equal(run_steps(item, range(3, 6)), uninterrupted.param_groups[0]["params"])
        assert_equal(item.ema_params, uninterrupted.ema_params)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("state_dtype", [None, "bfloat16", "int8"])
def test_low_precision_state_round_trips_through_torch(dtype, state_dtype):
    optimizer, exact = (
        fastopt.torch.Adam(create_params(dtype), state_dtype=state_dtype),
        fastopt.torch.Adam(create_params(dtype)),
    )
    params, exact_params = run_steps(optimizer, [0]), run_steps(exact, [0])
    reference = torch.optim.Adam(params)
    with torch.optim.preserve_state_dtype_on_load(False):
        reference.load_state_dict(save_and_load(optimizer.state_dict()))
    for name in ("exp_avg", "exp_avg_sq"):
        assert_close(
            reference.state[params[0]][name].float(), exact.state[exact_params[0]][name], rtol=0.13, atol=1e-5
        )
    run_steps(reference)
    for saved in (reference.state_dict(), create_torch_state_dict(dtype)):
        optimizer.load_state_dict(save_and_load(saved))
        run_steps(optimizer)
        assert optimizer.state[params[0]]["exp_avg"].dtype == getattr(torch, state_dtype or "float32")
        assert optimizer.step_count == 7


def create_torch_state_dict(dtype):
    optimizer = torch.optim.Adam(create_params(dtype))
    run_steps(optimizer, range(4))
    return optimizer.state_dict()


@pytest.mark.parametrize(("state_dtype", "size"), [(None, 10), ("int8", 4)])
def test_saved_file_keeps_state_size(state_dtype, size):
    param = torch.ones(512, 512, dtype=torch.bfloat16, requires_grad=True)
    optimizer = fastopt.torch.Adam([param], state_dtype=state_dtype)
    run_steps(optimizer)
    saved, file = optimizer.state_dict(), io.BytesIO()
    torch.save(saved, file)
    assert file.tell() / param.numel() == pytest.approx(size, abs=0.1)
    run_steps(optimizer)
    file.seek(0)
    assert_equal(saved["state"], torch.load(file, weights_only=True)["state"])


def test_state_dtype_change_between_steps():
    optimizer = fastopt.torch.Adam(create_params(torch.bfloat16), state_dtype="int8")
    param = run_steps(optimizer)[0]
    assert set(optimizer.state[param]) > {"remainder", "exp_avg_scale"}
    optimizer.param_groups[0].update(state_dtype=None, param_rounding="stochastic")
    run_steps(optimizer)
    assert set(optimizer.state[param]) == {"step", "exp_avg", "exp_avg_sq"}


def test_sparse_gradient_with_16_bit_parameters_and_int8_state():
    table = torch.nn.Embedding.from_pretrained(torch.zeros(300, 2).bfloat16(), freeze=False, sparse=True)
    optimizer = fastopt.torch.Adam(table.parameters(), lr=0.5, state_dtype="int8")
    for row in (0, 1):
        table(torch.tensor([row])).sum().backward()
        optimizer.step(zero_grad=True)
    assert table.weight[:, 0].nonzero().flatten().tolist() == [0, 1]
    assert optimizer.state_dict()["state"][0]["exp_avg"].count_nonzero() == 4


@pytest.mark.parametrize("name", [name for name in SHARED_RULES if name not in ("Adafactor", "Muon")])
def test_complex_parameters_match_torch(name):
    optimizer, reference = (
        getattr(item, name)(create_params(torch.complex128)) for item in (fastopt.torch, torch.optim)
    )
    assert_close(run_steps(optimizer), run_steps(reference))
    states = save_and_load(optimizer.state_dict()), save_and_load(reference.state_dict())
    optimizer.load_state_dict(states[1])
    reference.load_state_dict(states[0])
    assert_close(run_steps(optimizer, range(3, 6)), run_steps(reference, range(3, 6)))


def test_conjugate_view_gradient():
    param = torch.zeros(2, dtype=torch.complex64, requires_grad=True)
    param.grad = torch.tensor([1j, 2 + 1j]).conj()
    fastopt.torch.SGD([param], lr=1.0).step(zero_grad=True)
    assert (param.tolist(), param.grad.tolist()) == ([1j, -2 + 1j], [0, 0])
