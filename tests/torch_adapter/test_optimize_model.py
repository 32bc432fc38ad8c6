"""`optimize_model` and its operators, against torch in float64."""

import copy
import io
import itertools
import math
from functools import partial

import pytest
from fusion_fixtures import no_size_thresholds  # noqa: F401

import fastopt
from fastopt import _kernels

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.utils.checkpoint import CheckpointError, checkpoint  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from fastopt._kernels.common.cpu import supported_levels  # noqa: E402
from fastopt.torch._fusion import attention, cross_entropy, dropout, gelu  # noqa: E402

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("one_torch_thread", "no_size_thresholds")]
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)
TOLERANCES = {torch.float32: 2e-6, torch.bfloat16: 5e-3}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(params=supported_levels())
def each_simd_level(request, monkeypatch):
    monkeypatch.setattr(_kernels, "level", request.param)


def optimize(model):
    return fastopt.torch.optimize_model(model, fastopt.torch.AdamW(model.parameters()))


def assert_norm_close(actual, expected, tolerance):
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert actual_tensor.shape == expected_tensor.shape
        assert (actual_tensor - expected_tensor).norm() <= tolerance * expected_tensor.norm()


def differentiate(function, inputs, order=1):
    """Return the output and its gradients. With order 2, return the gradients of their squared norm."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*inputs)
    output_grad = (torch.arange(output.numel()) % 7 - 2).view(output.shape).to(output.dtype)
    grads = torch.autograd.grad(output, inputs, output_grad, create_graph=order == 2)
    if order == 2:
        grads = torch.autograd.grad(sum(grad.square().sum() for grad in grads), inputs)
    return [output, *grads]


def assert_matches_reference(function, reference, inputs, order=1, tolerance_factor=1):
    expected = differentiate(reference, [tensor.double() for tensor in inputs], order)
    tolerance = tolerance_factor * TOLERANCES[inputs[0].dtype]
    assert_norm_close(differentiate(function, inputs, order), expected, tolerance)


def get_dropout_factors(shape, seed, probability, row_length):
    return dropout.apply_dropout(torch.ones(shape), torch.tensor(seed), probability, row_length).double()


@pytest.mark.parametrize("probability", [0.001, 0.1, 0.5, 0.93])
def test_dropout_mask_is_independent_bernoulli(probability):
    masks = [get_dropout_factors((1024, 512), seed, probability, 512) for seed in (0, 1)]
    assert masks[0].unique().tolist() == [0, pytest.approx(1 / (1 - probability), rel=1e-7)]
    deviation = math.sqrt(probability * (1 - probability))
    first, second = (((mask == 0).double() - probability) / deviation for mask in masks)
    shifted = [first.roll(shift, axis) for axis in (0, 1) for shift in (1, 2, 3, 8, 16, 256)]
    for statistic in [first, first * second, *(first * other for other in shifted)]:
        assert abs(statistic.mean()) * math.sqrt(first.numel()) < (4 if probability > 0.01 else 7)
    for axis in (0, 1):  # The counts of rows and columns have binomial variance.
        assert float(first.sum(axis).var()) == pytest.approx(first.shape[axis], rel=0.25)


@each_dtype
@pytest.mark.usefixtures("each_simd_level")
def test_dropout_applies_one_mask_to_output_and_gradient(dtype):
    factors = get_dropout_factors((37, 1111), 5, 0.3, 3000)
    x = torch.randn(37, 1111).to(dtype)
    actual = differentiate(lambda x: dropout.apply_dropout(x, torch.tensor(5), 0.3, 3000), [x])
    assert_equal(actual, differentiate(lambda x: (x * factors.float()).to(dtype), [x]))


def test_results_do_not_depend_on_thread_count():
    model, x = nn.TransformerEncoderLayer(32, 4, 700, batch_first=True), torch.randn(3, 20, 32)
    optimize(model)
    results, thread_count = [], fastopt.get_num_threads()
    try:
        for count in (1, 3):
            fastopt.set_num_threads(count)
            torch.manual_seed(0)
            results.append(differentiate(model, [x]))
    finally:
        fastopt.set_num_threads(thread_count)
    assert_equal(*results)


@each_dtype
@pytest.mark.usefixtures("each_simd_level")
def test_gelu_matches_torch(dtype):
    x = torch.cat([3 * torch.randn(20_000), torch.tensor([0, 1e-30, -1e30, 1e30, 200, -200])]).to(dtype)
    actual = differentiate(lambda x: gelu._gelu_op(x, None), [x])
    expected = differentiate(partial(functional.gelu, approximate="tanh"), [x.double()])
    torch.testing.assert_close(actual, expected, rtol=TOLERANCES[dtype], atol=2e-6, check_dtype=False)
    assert gelu._gelu_op(torch.tensor([math.nan], dtype=dtype), None).isnan()


@each_dtype
@pytest.mark.usefixtures("each_simd_level")
@pytest.mark.parametrize(("class_count", "ignore_index"), [(5, -100), (2500, -100), (2500, 3)])
def test_cross_entropy_matches_torch(dtype, class_count, ignore_index):
    logits = (4 * torch.randn(6, class_count) - 100).to(dtype)
    logits[0, :-2] = -math.inf
    labels = torch.tensor([class_count - 1, 0, ignore_index, 2, ignore_index, 4])
    assert_matches_reference(
        lambda logits: cross_entropy.compute_cross_entropy_sum(logits, labels, ignore_index),
        lambda logits: functional.cross_entropy(logits, labels, ignore_index=ignore_index, reduction="sum"),
        [logits],
    )


@pytest.mark.parametrize("label", [-1, 5])
def test_cross_entropy_rejects_label_out_of_range(label):
    with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
        cross_entropy.compute_cross_entropy_sum(torch.ones(1, 5), torch.tensor([label]), -100)


def compute_reference_attention(query, key, value, mask, probability, is_causal):
    """torch's attention weights, obtained with an identity matrix as the values, under the mask of seed 7."""
    identity = torch.eye(key.shape[2], dtype=key.dtype).expand(*key.shape[:2], -1, -1)
    mask = mask.double() if mask is not None and mask.is_floating_point() else mask
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        weights = functional.scaled_dot_product_attention(
            query, key, identity, mask, is_causal=is_causal, enable_gqa=True
        )
    weights = weights * get_dropout_factors(weights.shape, 7, probability, key.shape[2])
    return weights @ value.repeat_interleave(query.shape[1] // key.shape[1], 1)


@each_dtype
@pytest.mark.usefixtures("each_simd_level")
@pytest.mark.parametrize("masking", ["none", "causal", "bool", "float"])
@pytest.mark.parametrize("sizes", [(1, 2, 1, 4), (5, 33, 7, 2), (50, 17, 64, 1), (150, 141, 130, 4)], ids=str)
def test_attention_matches_torch(monkeypatch, dtype, masking, sizes):
    monkeypatch.setattr(attention, "draw_seed", lambda: torch.tensor(7))
    query_count, key_count, feature_count, key_head_count = sizes
    query = torch.randn(2, query_count, 4, feature_count).transpose(1, 2)
    key = torch.randn(2, key_head_count, key_count, feature_count)
    value = torch.randn(2, key_head_count, feature_count, key_count).mT
    allowed = torch.rand(2, 1, query_count, key_count) < 0.7
    allowed[0, 0, 0] = False
    mask = {"bool": allowed, "float": torch.randn(key_count, query_count).T}.get(masking)
    assert_matches_reference(
        lambda *inputs: attention.try_attention(*inputs, mask, 0.2, None, masking == "causal"),
        lambda *inputs: compute_reference_attention(*inputs, mask, 0.2, masking == "causal"),
        [tensor.to(dtype) for tensor in (query, key, value)],
    )


def test_attention_propagates_nan():
    query = torch.ones(1, 1, 3, 4)
    query[0, 0, 1, 0] = math.nan
    output = attention.try_attention(query, *torch.ones(2, 1, 1, 3, 4), None, 0.1, None, False)
    assert output[0, 0].isnan().all(-1).tolist() == [False, True, False]


def test_operators_have_second_derivatives(monkeypatch):
    monkeypatch.setattr(attention, "draw_seed", lambda: torch.tensor(7))
    x, labels = torch.randn(2, 2, 6, 5), torch.arange(24) % 5

    def run_fused(x):
        x = attention.try_attention(x, x, gelu._gelu_op(x, None), None, 0.2, None, True)
        return cross_entropy.compute_cross_entropy_sum(x.flatten(0, 2), labels, 0)

    def run_reference(x):
        x = compute_reference_attention(x, x, functional.gelu(x, approximate="tanh"), None, 0.2, True)
        return functional.cross_entropy(x.flatten(0, 2), labels, ignore_index=0, reduction="sum")

    assert_matches_reference(run_fused, run_reference, [x], order=2)


TINY_PROBABILITY = 1e-12  # Dropout is active but drops nothing, so that results can be compared with torch's.


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("is_self_attention", [False, True])
@pytest.mark.parametrize("masking", ["none", "causal", "per head"])
@pytest.mark.parametrize("padded", [False, True])
def test_multihead_attention_matches_torch(batch_first, is_self_attention, masking, padded):
    layer = nn.MultiheadAttention(12, 3, TINY_PROBABILITY, batch_first=batch_first)
    nn.init.normal_(layer.in_proj_bias)
    reference, handle = copy.deepcopy(layer).double(), optimize(layer)
    masks = {"causal": torch.ones(5, 5).triu(1).bool(), "per head": torch.rand(6, 5, 5).triu(1) > 0.5}
    options = {
        "attn_mask": masks.get(masking),
        "is_causal": masking == "causal",
        "key_padding_mask": torch.arange(5) >= torch.tensor([[5], [2]]) if padded else None,
        "need_weights": False,
    }

    def run_layer(layer, x):
        memory = x if is_self_attention else x.cos()
        return layer(x, memory, memory, **options)[0]

    x = torch.randn((2, 5, 12) if batch_first else (5, 2, 12))
    assert_matches_reference(partial(run_layer, layer), partial(run_layer, reference), [x])
    assert handle.get_report()[""] == "fastopt::attention"
    assert layer(x, x, x)[1].shape == (2, 5, 5)


def create_encoder_layer():
    torch.manual_seed(0)
    return nn.TransformerEncoderLayer(16, 2, 24, dropout=0.3, batch_first=True)


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("count_flops", [False, True])
def test_checkpointing_recomputes_the_same_masks(use_reentrant, count_flops):
    def compute_grads(call_model):
        model = create_encoder_layer()
        optimize(model)
        x = torch.randn(2, 5, 16, requires_grad=True)
        loss = call_model(model, x).sin().sum()
        with FlopCounterMode(display=False) if count_flops else torch.enable_grad():
            loss.backward()
        return [x.grad, model.self_attn.in_proj_weight.grad.clone(), torch.rand(3)]

    expected = compute_grads(lambda model, x: model(x))
    assert_norm_close(compute_grads(partial(checkpoint, use_reentrant=use_reentrant)), expected, 1e-6)


def test_removal_before_checkpoint_recomputation_raises():
    model = create_encoder_layer()
    with optimize(model):
        loss = checkpoint(model, torch.randn(2, 5, 16), use_reentrant=False).sum()
    with pytest.raises(CheckpointError):
        loss.backward()


def test_masks_follow_torch_generator_and_remove_restores_torch():
    model, reference, x = create_encoder_layer(), create_encoder_layer(), torch.randn(2, 5, 16)
    with optimize(model) as handle:
        rng_state, output = torch.get_rng_state(), model(x)
        assert not torch.equal(model(x), output)
        torch.set_rng_state(rng_state)
        assert_equal(model(x), output)
        assert handle.get_report()["dropout1"] == "fastopt::dropout"
        assert_norm_close([model.eval()(x)], [reference.eval()(x)], 1e-6)
    outputs = []
    for module in (model, reference):
        torch.manual_seed(1)
        outputs.append(module.train()(x))
    assert_equal(*outputs)
    assert [(type(layer), vars(layer).keys()) for layer in model.modules()] == [
        (type(layer), vars(layer).keys()) for layer in reference.modules()
    ]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_zero_gradient_rows_are_skipped_without_changing_results(dtype):
    layer, x = nn.Linear(20, 300).to(dtype), torch.randn(40, 20).to(dtype)
    reference, output_grad = copy.deepcopy(layer).double(), -torch.zeros(40, 300, dtype=dtype)
    output_grad[3], output_grad[17, -1], output_grad[39, 0] = torch.randn(300), 2, -1
    optimize(layer)
    grads = []
    for module in (layer, reference):
        inputs = x.to(module.weight.dtype).clone().requires_grad_()
        module(inputs).backward(output_grad.to(inputs.dtype))
        grads.append([inputs.grad, module.weight.grad, module.bias.grad])
    assert len(layer.weight.grad.compact.products[0][0]) == 3
    assert_norm_close(*grads, TOLERANCES.get(dtype, 1e-14))


def create_transformers_model(name, probability=TINY_PROBABILITY):
    import transformers as hf

    torch.manual_seed(0)
    sizes = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    if name == "gpt2":
        rates = dict.fromkeys(["attn_pdrop", "resid_pdrop", "embd_pdrop"], probability)
        return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **rates))
    sizes["intermediate_size"] = 40
    if name == "llama":
        config = hf.LlamaConfig(**sizes, num_key_value_heads=2, attention_dropout=probability)
        return hf.LlamaForCausalLM(config)
    rates = dict.fromkeys(["attention_probs_dropout_prob", "hidden_dropout_prob"], probability)
    return hf.BertForMaskedLM(hf.BertConfig(**sizes, **rates))


def compute_loss_and_grads(model, padded=True, autocast=False, **options):
    ids = torch.arange(2, 23).view(3, 7)
    mask = torch.arange(7) < torch.tensor([[7], [3], [5]]) if padded else torch.ones(3, 7, dtype=torch.bool)
    with torch.autocast("cpu", enabled=autocast):
        loss = model(ids, attention_mask=mask.long(), labels=ids.masked_fill(~mask, -100), **options).loss
    loss.backward()
    return [loss, torch.cat([param.grad.flatten() for param in model.parameters()])]


@pytest.mark.frameworks
@pytest.mark.parametrize("name", ["gpt2", "llama", "bert"])
@pytest.mark.parametrize(("padded", "autocast"), list(itertools.product([False, True], repeat=2)))
def test_transformers_model_matches_torch(name, padded, autocast):
    model, options = create_transformers_model(name), {"num_items_in_batch": 5} if padded else {}
    expected = compute_loss_and_grads(copy.deepcopy(model).double(), padded, **options)
    handle = optimize(model)
    if autocast:
        model.activation_checkpointing_enable()
    actual = compute_loss_and_grads(model, padded, autocast, **options)
    assert_norm_close(actual, expected, 1e-2 if autocast else 2e-6)
    paths = list(handle.get_report().values())
    assert paths.count("fastopt::attention") == 2
    assert paths.count("fastopt::gelu") == 2 * (name == "gpt2")
    assert paths.count("fastopt::cross_entropy") == (name != "bert")


@pytest.mark.frameworks
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_transformers_model_generates_copies_and_is_restored(name):
    model, reference = create_transformers_model(name, 0.2), create_transformers_model(name, 0.2)
    prompt = torch.tensor([[5, 6, 7]])
    replaced_handle = optimize(model)
    with optimize(model):
        replaced_handle.remove()
        assert model.config._attn_implementation == "fastopt"
        assert_equal(*(module.eval().generate(prompt, max_new_tokens=4) for module in (model, reference)))
        torch.save(model, file := io.BytesIO())
        assert b"fastopt" not in file.getvalue()
        model_copy = copy.deepcopy(model)
    results = []
    for module in (reference, model, model_copy):
        torch.manual_seed(1)
        results.append(compute_loss_and_grads(module.train()))
        assert module.config._attn_implementation == "sdpa"
    assert_equal(results[1:], results[:1] * 2)
    assert vars(model).keys() == vars(reference).keys()


@pytest.mark.frameworks
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_transformers_model_compiles_to_one_graph(name):
    model = create_transformers_model(name)
    expected = compute_loss_and_grads(copy.deepcopy(model).double())
    handle = optimize(model)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_norm_close(compute_loss_and_grads(compiled, use_cache=False), expected, 2e-6)
    assert list(handle.get_report().values()).count("fastopt::attention, under torch.compile") == 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute")
def test_custom_operators_pass_opcheck():
    from fastopt.torch._fusion import linear

    def create_input(*shape):
        return torch.randn(shape, requires_grad=True)

    seed, heads = torch.tensor(3), [create_input(2, head_count, 5, 3) for head_count in (4, 2, 2)]
    for operator, args in [
        (dropout.apply_dropout, (create_input(4, 5), seed, 0.2, 5)),
        (gelu._gelu_op, (create_input(4, 5), None)),
        (attention._attention_op, (seed, *heads, None, 0.2, 0.5, True)),
        (cross_entropy._cross_entropy_op, (create_input(4, 5), torch.arange(4), 2)),
        (linear._linear_op, (create_input(4, 5), create_input(3, 5), create_input(3), True)),
        (linear._linear_op, (torch.ones(4, 5), create_input(5, 3), None, False)),
    ]:
        assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}
