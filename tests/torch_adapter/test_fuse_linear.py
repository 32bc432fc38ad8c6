"""`fuse_linear` gives torch's results, whatever the training loop does."""

import copy
import gc
import io
import pickle
import weakref
from contextlib import nullcontext, suppress
from functools import partial

import pytest
from fusion_fixtures import no_size_thresholds  # noqa: F401

import fastopt
from subprocesses import run_isolated

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402
from torch_scenarios import RULES, assert_equal, save_and_load  # noqa: E402

from fastopt.torch import _matmul, fuse_linear  # noqa: E402
from fastopt.torch._fusion import linear  # noqa: E402
from fastopt.torch._lazy import is_compact  # noqa: E402

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("one_torch_thread", "no_size_thresholds")]
assert_close = partial(torch.testing.assert_close, rtol=1e-9, atol=1e-11)


class Model(nn.Module):
    def __init__(self, tied=False, dtype=torch.float64, width=67):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(150, width, padding_idx=-149)
        self.block = nn.Sequential(
            nn.Linear(width, 131), nn.ReLU(inplace=True), nn.Linear(131, width, bias=False)
        )
        self.head = nn.Linear(width, 150)
        if tied:
            self.head.weight = self.embedding.weight
        self.to(dtype)

    def forward(self, tokens, call_block=lambda block, x: block(x)):
        x = self.embedding(tokens)
        return self.head(x + call_block(self.block, x)).log_softmax(-1)[..., 3].mean()


def create_tokens(seed, length=3):
    return torch.randint(9, (2, length), generator=torch.Generator().manual_seed(seed))


def run_backward(model, step):
    model(create_tokens(step)).backward()


def with_grad_edit(action):
    def loop(model, step):
        run_backward(model, step)
        for param in model.parameters():
            action(param)

    return loop


def accumulate_grads(model, step, count=3):
    batch = create_tokens(0)
    for index in range(count):
        model(batch.copy_(create_tokens(step + 10 * index))).backward()


def refill_buffers(model, step):
    x, output_grad = (torch.empty(2, 67, dtype=torch.float64) for _ in range(2))
    for index in range(2):
        model.block(x.fill_(index + step)).backward(output_grad.fill_(index - 3))
    x.zero_(), output_grad.zero_()


def clip_grads(model, step, **options):
    accumulate_grads(model, step, 2)
    return nn.utils.clip_grad_norm_(model.parameters(), 0.01, **options)


def add_grad_penalty(model, step):
    loss = model(create_tokens(step))
    grads = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
    (loss + sum(grad.square().sum() for grad in grads)).backward()


def assign_grads(model, step):
    params = list(model.parameters())
    for param, grad in zip(params, torch.autograd.grad(model(create_tokens(step)), params), strict=True):
        param.grad = grad


def apply_hook(model, step):
    with model.head.weight.register_hook(lambda grad: grad.sin()):
        run_backward(model, step)


def toggle_requires_grad(model, step):
    model.block[0].weight.requires_grad_(step != 1)
    model.embedding.weight.requires_grad_(step == 1)
    run_backward(model, step)


def run_vmap(model, step):
    torch.vmap(model)(create_tokens(step)).sum().backward()


def run_inference(model, step):
    run_backward(model, step)
    with torch.inference_mode():
        return model(create_tokens(9)), model.head.weight.grad.sum()


def scale_data(param):
    param.grad.data /= 3
    param.grad.data = param.grad.data.clamp(-0.01, 0.01)


LOOPS = {
    "plain": run_backward,
    "accumulated": accumulate_grads,
    "accumulated long": partial(accumulate_grads, count=30),
    "many rows": lambda model, step: model(create_tokens(step, 200)).backward(),
    "few and many rows": lambda model, step: (
        [model(create_tokens(step, n)).backward() for n in (2, 200, 2)] and None
    ),
    "no rows": lambda model, step: model.block(torch.ones(0, 67).double()).sum().backward(),
    "one vector": lambda model, step: model.block(torch.ones(134).double()[::2]).sum().backward(),
    "refilled buffers": refill_buffers,
    "used twice": lambda model, step: model(create_tokens(step), lambda block, x: block(block(x))).backward(),
    "checkpointed": lambda model, step: model(
        create_tokens(step), partial(checkpoint, use_reentrant=False)
    ).backward(),
    "reentrant": lambda model, step: model(
        create_tokens(step), partial(checkpoint, use_reentrant=True)
    ).backward(),
    "decay in the loss": lambda model, step: (
        model(create_tokens(step)) + model.head.weight.square().sum()
    ).backward(),
    "clipped": clip_grads,
    "clipped by maximum": partial(clip_grads, norm_type="inf"),
    "clipped by value": with_grad_edit(lambda param: nn.utils.clip_grad_value_(param, 0.001)),
    "divided": with_grad_edit(lambda param: param.grad.div_(4)),
    "doubled": with_grad_edit(lambda param: param.grad.add_(param.grad)),
    "edited by view": with_grad_edit(lambda param: param.grad[0].fill_(1)),
    "edited in NumPy": with_grad_edit(lambda param: param.grad.numpy().clip(0, out=param.grad.numpy())),
    "edited by data": with_grad_edit(scale_data),
    "copied": with_grad_edit(
        lambda param: setattr(param, "grad", pickle.loads(pickle.dumps(copy.deepcopy(param.grad))))
    ),
    "gradient penalty": add_grad_penalty,
    "autograd.grad": assign_grads,
    "hook": apply_hook,
    "frozen": toggle_requires_grad,
    "vmap": run_vmap,
    "evaluated": run_inference,
}


def train_model(loop, library, set_to_none=True, **options):
    model, results = Model(**options), []
    optimizer = library.AdamW(model.parameters(), lr=0.01, eps=1e-3)
    if library is fastopt.torch:
        assert len(fuse_linear(model, optimizer).names) == 4
    for step in range(3):
        optimizer.zero_grad(set_to_none)
        results.append(loop(model, step))
        optimizer.step()
        optimizer.load_state_dict(save_and_load(optimizer.state_dict()))
    return model.state_dict(), results, [param.grad for param in model.parameters()]


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("options", [{}, {"tied": True}, {"set_to_none": False}], ids=str)
def test_training_loop_matches_torch(loop, options):
    assert_close(*(train_model(LOOPS[loop], library, **options) for library in (fastopt.torch, torch.optim)))


@pytest.mark.parametrize("loop", ["plain", "accumulated", "used twice", "checkpointed", "clipped", "divided"])
@pytest.mark.parametrize("tied", [False, True])
def test_gradients_stay_factored(loop, tied):
    model = Model(tied, width=1500)
    optimizer = fastopt.torch.AdamW(model.parameters())
    fuse_linear(model, optimizer)
    LOOPS[loop](model, 0)
    optimizer.step()
    assert all(is_compact(param.grad) for param in model.parameters() if param.ndim == 2)


# SOAP's basis for a gradient of low rank depends on its rounding errors.
@pytest.mark.parametrize("name", [name for name in RULES if name != "SOAP"])
def test_each_rule_matches_unfused_model(name):
    def run_scenario(fused):
        model = Model()
        optimizer = getattr(fastopt.torch, name)(model.parameters(), clip_norm=0.1, ema_decay=0.5)
        if fused:
            fuse_linear(model, optimizer)
        for step in range(3):
            run_backward(model, step)
            optimizer.step(zero_grad=True, grad_scale=0.5)
        return model.state_dict(), optimizer.ema_params, optimizer.grad_norm

    assert_close(run_scenario(True), run_scenario(False), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tied", [False, True])
def test_low_precision_error_is_within_torch_error(dtype, tied):
    def compute_update(model, fused):
        before = nn.utils.parameters_to_vector(model.parameters()).detach().double()
        optimizer = fastopt.torch.SGD(model.parameters(), lr=30.0)
        if fused:
            fuse_linear(model, optimizer)
        accumulate_grads(model, 0, 2)
        optimizer.step()
        return nn.utils.parameters_to_vector(model.parameters()).detach().double() - before

    exact = compute_update(Model(tied, dtype).double(), False)
    fused_error, torch_error = (
        float((compute_update(Model(tied, dtype), fused) - exact).norm()) for fused in (True, False)
    )
    assert fused_error < 1.5 * torch_error


@pytest.mark.parametrize("autocast", [False, True])
def test_grad_scaler_unscales_and_skips(autocast):
    def run_scenario(library):
        model, scaler = Model(dtype=torch.float32), torch.GradScaler("cpu")
        optimizer = library.SGD(model.parameters(), lr=0.1)
        if library is fastopt.torch:
            fuse_linear(model, optimizer)
        for factor in (1.0, torch.inf, 1.0):
            optimizer.zero_grad()
            with torch.autocast("cpu", enabled=autocast):
                loss = model(create_tokens(0)) * factor
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return model.state_dict(), scaler.get_scale()

    assert_close(
        run_scenario(fastopt.torch), run_scenario(torch.optim), rtol=1e-5, atol=1e-3 if autocast else 1e-6
    )


def test_nonfinite_gradient_skips_step():
    model = Model()
    optimizer = fastopt.torch.Adam([model.head.weight], nonfinite="skip")
    assert fuse_linear(model, optimizer).names == ["head"]
    (model(create_tokens(0)) * torch.nan).backward()
    optimizer.step()
    assert optimizer.skipped_steps == 1
    assert_equal(model.state_dict(), Model().state_dict())


def test_misaligned_weight_is_realigned():
    layer, x = nn.Linear(40, 50), torch.ones(40)
    expected = layer(x)
    memory = bytearray(b"\0" + layer.weight.detach().numpy().tobytes())
    layer.weight.data = torch.frombuffer(memory, dtype=torch.float32, offset=1).view(50, 40)
    fuse_linear(layer, fastopt.torch.SGD(layer.parameters()))
    assert layer.weight.data_ptr() % 4 == 0
    assert_close(layer(x), expected, rtol=1e-5, atol=1e-6)


def test_copies_and_removed_model_are_not_fused():
    model = Model()
    expected = model(create_tokens(0))
    with fuse_linear(model, fastopt.torch.Adam(model.parameters())):
        torch.save(model, file := io.BytesIO())
        assert b"fastopt" not in file.getvalue()
        model_copy = copy.deepcopy(model)
        assert_close(model_copy(create_tokens(0)), expected)
    run_backward(model_copy, 0)
    assert model.head.weight.grad is None
    run_backward(model, 0)
    assert type(model.head.weight.grad) is type(model_copy.head.weight.grad) is torch.Tensor
    assert type(model.head) is type(model_copy.head) is nn.Linear
    assert len(fuse_linear(model_copy, fastopt.torch.Adam(model_copy.parameters())).names) == 4


def test_invalid_use_raises():
    model = Model()
    with pytest.raises(TypeError, match=r"not a torch\.optim"):
        fuse_linear(model, torch.optim.Adam(model.parameters()))
    optimizer = fastopt.torch.Adam(model.parameters())
    fuse_linear(model, optimizer)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model.head(torch.ones(2, 5).double())
    with pytest.raises(IndexError):
        model(torch.tensor([150]))
    stale_loss = model(create_tokens(0))
    run_backward(model, 0)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale_loss.backward()


def fuse_with_sgd(model):
    return fuse_linear(model, fastopt.torch.SGD(model.parameters()))


def get_grads(model):
    return [param.grad.clone() for param in model.parameters() if param.requires_grad]


def compute_relative_error(actual, expected):
    actual, expected = (nn.utils.parameters_to_vector(part).double() for part in (actual, expected))
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("backend", ["KERNEL", "BLAS", "ONEDNN"])
@pytest.mark.parametrize("length", [3, 100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_backend_under_autocast_is_within_torch_error(monkeypatch, backend, length, dtype):
    monkeypatch.setattr(linear, "select_backend", lambda *_: _matmul.Backend[backend])

    def compute_grads(model):
        with torch.autocast("cpu"):
            loss = model(create_tokens(0, length))
        loss.backward()
        return get_grads(model)

    expected, model = compute_grads(Model(dtype=dtype).double()), Model(dtype=dtype)
    handle = fuse_with_sgd(model)
    torch_error = compute_relative_error(compute_grads(Model(dtype=dtype)), expected)
    assert compute_relative_error(compute_grads(model), expected) < 1.2 * torch_error
    assert handle.get_report()["head"].startswith(_matmul.Backend[backend])
    assert ("embedding" in handle.names) == (length == 3)


def test_backend_depends_on_processor_dtype_and_rows(monkeypatch):
    def select(row_count, dtype=torch.float32, weight_dtype=torch.float32, width=64):
        return _matmul.select_backend(row_count, dtype, torch.empty(64, width, dtype=weight_dtype)).name

    monkeypatch.setattr(_matmul._kernels, "level", "avx512")
    monkeypatch.setattr(_matmul, "_IS_AMD", True)
    monkeypatch.setattr(_matmul, "NATIVE_DTYPES", {torch.bfloat16})
    assert [select(1024), select(32, torch.bfloat16), select(1024, torch.float16)] == ["KERNEL"] * 3
    assert [select(1024, torch.bfloat16), select(1, torch.bfloat16, torch.bfloat16)] == ["ONEDNN"] * 2
    monkeypatch.setattr(_matmul._kernels, "level", "avx2")
    assert [select(128), select(1024), select(1024, width=8)] == ["KERNEL", "BLAS", "KERNEL"]
    monkeypatch.setattr(_matmul._kernels, "level", "avx512")
    monkeypatch.setattr(_matmul, "_IS_AMD", False)
    assert [select(128), select(1024)] == ["KERNEL", "BLAS"]
    monkeypatch.setattr(_matmul._kernels, "level", "baseline")
    assert [select(8), select(128)] == ["KERNEL", "BLAS"]


def test_autocast_sees_weight_edits_and_rejects_step_before_backward():
    layer, x = nn.Linear(64, 64, bias=False), torch.ones(2, 64, requires_grad=True)
    fuse_with_sgd(layer)
    with torch.autocast("cpu"):
        output = layer(x)
        layer.weight.data.mul_(2)
        assert_equal(layer(x), 2 * output)
    with torch.no_grad():
        layer.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


INPUT_LAYOUTS = {
    "vector": lambda: torch.randn(8),
    "strided vector": lambda: torch.randn(16)[::2],
    "matrix": lambda: torch.randn(8, 8),
    "transposed matrix": lambda: torch.randn(8, 8).T,
    "batch": lambda: torch.randn(2, 4, 8),
    "transposed batch": lambda: torch.randn(4, 2, 8).transpose(0, 1),
    "sliced batch": lambda: torch.randn(2, 4, 9)[..., :8],
}


@pytest.mark.parametrize("layout", INPUT_LAYOUTS)
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_saved_tensors_match_torch(layout, bias, is_frozen, autocast):
    layer, x = nn.Linear(8, 8, bias).requires_grad_(not is_frozen), INPUT_LAYOUTS[layout]().requires_grad_()

    def record_saved_tensors():
        saved = []
        hooks = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None)
        with hooks, torch.autocast("cpu", enabled=autocast):
            layer(x)
        return [tensor.clone() for tensor in saved]

    expected = record_saved_tensors()
    fuse_linear(layer, fastopt.torch.SGD([layer.weight, x]))
    assert_equal(record_saved_tensors(), expected)


class SelfAttention(nn.MultiheadAttention):
    def __call__(self, x):
        return super().__call__(x, x, x, need_weights=False)[0]


@pytest.mark.parametrize("fused_pass", ["forward", "backward"])
@pytest.mark.parametrize("switch", ["dispatch mode", "function mode", "handle"])
@pytest.mark.parametrize("autocast", [False, True])
def test_checkpoint_recomputation_may_take_another_path(fused_pass, switch, autocast):
    def compute_grads(is_fused):
        torch.manual_seed(0)
        attention = SelfAttention(8, 2, batch_first=True)
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8, bias=False), attention)

        def enter_pass(name):
            if not is_fused:
                return nullcontext()
            if switch == "handle":
                return fuse_with_sgd(model) if name == fused_pass else nullcontext()
            fuse_with_sgd(model)
            if name == fused_pass:
                return nullcontext()
            return FlopCounterMode(display=False) if switch == "dispatch mode" else torch.device("cpu")

        x = torch.randn(2, 4, 8)
        with enter_pass("forward"), torch.autocast("cpu", enabled=autocast):
            loss = checkpoint(model, x, use_reentrant=False).square().sum()
        with enter_pass("backward"):
            loss.backward()
        return get_grads(model)

    assert compute_relative_error(compute_grads(True), compute_grads(False)) < (2e-2 if autocast else 1e-6)


def test_multihead_attention_matches_torch_with_dropout():
    def compute_grads(is_fused):
        torch.manual_seed(0)
        model = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True).double()
        handle = fuse_with_sgd(model) if is_fused else None
        model(torch.randn(2, 3, 32).double()).sin().sum().backward()
        if is_fused:
            assert handle.names == ["self_attn", "linear1", "linear2"]
            assert is_compact(model.self_attn.in_proj_weight.grad)
            assert is_compact(model.self_attn.out_proj.weight.grad)
        return get_grads(model)

    assert_close(compute_grads(True), compute_grads(False))


@pytest.mark.parametrize("clone", [copy.copy, nn.Module._replicate_for_data_parallel])
@pytest.mark.parametrize("wrap", [nn.Parameter, torch.clone])
def test_shallow_clone_uses_its_own_parameters(clone, wrap):
    model = Model()
    fuse_with_sgd(model)
    x, indices = torch.randn(4, 67).double(), torch.arange(4)
    head, embedding = clone(model.head), clone(model.embedding)
    head._parameters = {name: wrap(2 * value) for name, value in model.head._parameters.items()}
    embedding._parameters = {"weight": wrap(2 * model.embedding.weight)}
    assert_close([head(x), embedding(indices)], [2 * model.head(x), 2 * model.embedding(indices)])


def test_torch_function_mode_is_applied():
    class DoubleOutput(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            output = func(*args, **(kwargs or {}))
            return 2 * output if func in (nn.functional.linear, nn.functional.embedding) else output

    model, reference = Model(), Model()
    handle = fuse_with_sgd(model)
    with DoubleOutput():
        assert_equal(model(create_tokens(0)), reference(create_tokens(0)))
    assert handle.names == []
    assert handle.get_report()["head"] == "torch: a TorchFunctionMode is active"


def assign_data(value):
    target = torch.zeros(value.shape)
    target.data = value
    return target


def check_direct_storage_access():
    from multiprocessing.reduction import ForkingPickler

    def create_lazy_grad():
        layer = nn.Linear(1024, 512)
        fuse_with_sgd(layer)
        layer(torch.ones(3, 1024)).sum().backward()
        assert is_compact(layer.weight.grad)
        return layer.weight.grad

    routes_with_value = [
        lambda grad: assign_data(grad.data),
        torch.from_dlpack,
        torch.tensor,
        lambda grad: torch.from_dlpack(torch.utils.dlpack.to_dlpack(grad.data)),
        lambda grad: pickle.loads(ForkingPickler.dumps(grad)),
        lambda grad: torch.empty(0).set_(grad.untyped_storage()).view(grad.shape),
        lambda grad: grad.__array__(),
        save_and_load,
    ]
    routes_that_may_raise = [
        assign_data,
        lambda grad: assign_data(grad).numpy(),
        lambda grad: assign_data(grad).tolist(),
        lambda grad: assign_data(grad) @ torch.eye(1024),
        lambda grad: assign_data(grad).share_memory_(),
        lambda grad: copy.deepcopy(assign_data(grad)),
        lambda grad: save_and_load(assign_data(grad)),
        lambda grad: assign_data(grad.detach()),
        lambda grad: torch.from_dlpack(torch.utils.dlpack.to_dlpack(grad)),
        lambda grad: torch.empty(0).set_(grad),
        lambda grad: torch.empty(0).set_(torch.Tensor.untyped_storage(grad)).view(grad.shape),
        lambda grad: grad.as_subclass(torch.Tensor),
        lambda grad: torch.zeros(512, 1024).map_(grad, lambda _, value: value),
        torch.asarray,
        torch.Tensor,
        torch.Tensor.numpy,
        torch.Tensor.tolist,
        nn.Parameter,
    ]
    for route in routes_with_value + routes_that_may_raise:
        grad = create_lazy_grad()
        with suppress(*[RuntimeError] * (route in routes_that_may_raise)):
            assert_equal(torch.as_tensor(route(grad)) + 0, torch.full((512, 1024), 3.0))


@pytest.mark.slow
def test_direct_storage_access_gives_value_or_runtime_error():
    run_isolated(check_direct_storage_access, PYTHONWARNINGS="ignore")


@pytest.mark.parametrize("length", [3, 200])
def test_fused_model_is_freed_by_reference_counting(length):
    model = Model()
    optimizer = fastopt.torch.AdamW(model.parameters())
    handle = fuse_linear(model, optimizer)
    model(create_tokens(0, length)).backward()
    optimizer.step()
    references = [weakref.ref(value) for value in (*model.modules(), *model.parameters())]
    gc.disable()
    try:
        del model, optimizer, handle
        assert [reference() for reference in references] == [None] * len(references)
    finally:
        gc.enable()


def test_names_and_report_describe_the_latest_training_step(monkeypatch):
    monkeypatch.setattr(linear, "MIN_WEIGHT_COUNT", 10_000)
    monkeypatch.setattr(linear, "MIN_MULTIPLY_COUNT", 10**6)
    model = Model()
    model.unused, model.foreign = nn.Linear(200, 200), nn.Linear(200, 200)
    params = [param for name, param in model.named_parameters() if not name.startswith("foreign")]
    handle = fuse_linear(model, fastopt.torch.SGD(params))
    run_backward(model, 0)
    with torch.no_grad():
        model(create_tokens(0, 200))
    assert handle.names == ["embedding", "head"]
    assert handle.get_report() == {
        "embedding": "row gradient",
        "block.0": "torch: the layer and the batch are too small to gain",
        "block.2": "torch: the layer and the batch are too small to gain",
        "head": "fastopt matmul, factored gradient",
        "unused": "not called",
        "foreign": "torch: the weight is not in the optimizer",
    }
    model(create_tokens(0, 200))
    assert handle.names == ["block.0", "block.2", "head"]


def test_lazy_and_parametrized_layers():
    layer = nn.LazyLinear(40)
    handle = fuse_with_sgd(layer)
    layer(torch.ones(2, 30)).sum().backward()
    assert is_compact(layer.weight.grad)
    expected = layer(torch.ones(30))
    nn.utils.parametrizations.weight_norm(layer)
    assert_close(copy.deepcopy(layer)(torch.ones(30)), expected, rtol=1e-5, atol=1e-6)
    handle.remove()
    assert_close(layer(torch.ones(30)), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("call_block", [lambda block, x: block(x), partial(checkpoint, use_reentrant=False)])
def test_compiled_model_runs_custom_operators(call_block):
    model, reference = Model(), Model()
    handle = fuse_with_sgd(model)
    torch.compile(model, backend="aot_eager", fullgraph=True)(create_tokens(0), call_block).backward()
    run_backward(reference, 0)
    assert_close(get_grads(model), get_grads(reference))
    assert handle.names == ["block.0", "block.2", "head"]
    assert handle.get_report()["head"] == "fastopt::linear, under torch.compile"


@pytest.mark.slow
def test_exported_and_traced_graphs_do_not_depend_on_fastopt():
    model = Model()
    fuse_with_sgd(model)
    assert "fastopt" not in torch.export.export(model, (create_tokens(0),)).graph_module.code
    assert [node.op for node in torch.fx.symbolic_trace(model.block).graph.nodes][1:-1] == ["call_module"] * 3


def test_checkpoint_does_not_recompute_the_last_layer(monkeypatch):
    model, shapes = Model(), []
    fuse_with_sgd(model)
    output = checkpoint(model.block, torch.ones(2, 67).double(), use_reentrant=False)

    def record_matmul(left, right, *args):
        shapes.append(tuple(right.shape))
        return _matmul.matmul(left, right, *args)

    monkeypatch.setattr(linear, "matmul", record_matmul)
    output.sum().backward()
    assert shapes == [(67, 131), (67, 131)]  # the first layer's output, and the second layer's input gradient
