"""Fine-tuning jobs to benchmark. Models are built from configs, since weights do not affect time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

import fastopt.torch

TORCH_IMPLEMENTATIONS = ("eager", "compiled")
IMPLEMENTATIONS = (*TORCH_IMPLEMENTATIONS, "fuse_linear", "optimize_model", "optimize_model+compile")
PRECISIONS = ("float32", "autocast", "bfloat16")


@dataclass
class Job:
    """A model, and a function that computes the loss of one micro-batch from it."""

    model: nn.Module
    compute_loss: Callable[[nn.Module], torch.Tensor]
    accumulation_steps: int = 1


def create_classifier_job(batch_size, length, padded=False, **config):
    """DistilBERT. With `padded`, lengths are spread from a quarter of `length` to all of it."""
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    model = DistilBertForSequenceClassification(DistilBertConfig(**config))
    ids, labels = torch.randint(1000, 30000, (batch_size, length)), torch.randint(2, (batch_size,))
    lengths = torch.linspace(length // 4 if padded else length, length, batch_size)
    mask = (torch.arange(length) < lengths[:, None]).long()
    return Job(model, lambda model: model(ids, attention_mask=mask, labels=labels).loss)


def create_embedding_job(batch_size, length):
    """all-MiniLM-L6-v2 with mean pooling and in-batch negatives."""
    from transformers import BertConfig, BertModel

    config = BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)
    ids = torch.randint(1000, 30000, (batch_size, length))

    def compute_loss(model):
        queries, passages = nn.functional.normalize(model(ids).last_hidden_state.mean(1)).chunk(2)
        return nn.functional.cross_entropy(20 * queries @ passages.T, torch.arange(len(queries)))

    return Job(BertModel(config, add_pooling_layer=False), compute_loss)


def create_lora_job(architecture, batch_size, length):
    """LoRA of rank 8 on PEFT's default layers, with checkpointing and two accumulated micro-batches."""
    import peft
    from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

    if architecture == "distilgpt2":
        config = GPT2Config(n_layer=6)
    else:
        sizes = {"hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152}
        heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
        config = LlamaConfig(num_hidden_layers=30, tie_word_embeddings=True, **sizes, **heads)
    model = AutoModelForCausalLM.from_config(config)
    model.activation_checkpointing_enable()
    is_conv1d = architecture == "distilgpt2"
    lora = peft.LoraConfig(r=8, lora_dropout=0.05, fan_in_fan_out=is_conv1d, task_type="CAUSAL_LM")
    ids = torch.randint(config.vocab_size, (batch_size, length))
    return Job(
        peft.get_peft_model(model, lora), lambda model: model(ids, labels=ids, use_cache=False).loss, 2
    )


def create_regression_job(model, *input_shape):
    inputs = torch.randn(input_shape)

    def compute_loss(model):
        output = model(inputs.to(next(model.parameters()).dtype))
        return (output[0] if isinstance(output, tuple) else output).float().sin().mean()

    return Job(model, compute_loss)


def create_encoder_job(width, head_count, batch_size, length):
    layer = nn.TransformerEncoderLayer(width, head_count, 4 * width, batch_first=True)
    return create_regression_job(nn.TransformerEncoder(layer, 4), batch_size, length, width)


def create_resnet_job():
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=10)
    images, labels = torch.randn(8, 3, 128, 128), torch.randint(10, (8,))
    return Job(ResNetForImageClassification(config), lambda model: model(images, labels=labels).loss)


def create_mlp_job(width, batch_size):
    hidden = [layer for _ in range(2) for layer in (nn.Linear(width, width), nn.ReLU(), nn.Dropout(0.1))]
    return create_regression_job(nn.Sequential(*hidden, nn.Linear(width, 10)), batch_size, width)


JOBS = {
    "distilbert-8x128": partial(create_classifier_job, 8, 128),
    "distilbert-8x128-padded": partial(create_classifier_job, 8, 128, padded=True),
    "distilbert-8x32": partial(create_classifier_job, 8, 32),
    "distilbert-2x32": partial(create_classifier_job, 2, 32),
    "width520-6x100": partial(
        create_classifier_job, 6, 100, dim=520, n_heads=10, hidden_dim=1900, n_layers=4
    ),
    "minilm-16x64": partial(create_embedding_job, 16, 64),
    "lora-distilgpt2-2x128": partial(create_lora_job, "distilgpt2", 2, 128),
    "lora-smollm2-2x128": partial(create_lora_job, "SmolLM2-135M", 2, 128),
    "encoder256-16x64": partial(create_encoder_job, 256, 8, 16, 64),
    "encoder328-12x50": partial(create_encoder_job, 328, 4, 12, 50),
    "resnet18": create_resnet_job,
    "lstm": lambda: create_regression_job(nn.LSTM(256, 512, 2, dropout=0.1), 50, 32, 256),
    "mlp64-32": partial(create_mlp_job, 64, 32),
    "mlp256-128": partial(create_mlp_job, 256, 128),
    "mlp512-1024": partial(create_mlp_job, 512, 1024),
}


def create_step(job_name, implementation, precision="float32"):
    """Return a function that runs forward, backward and update, and returns the last loss.

    "eager" and "compiled" are torch alone, with its fused AdamW.
    """
    torch.manual_seed(0)
    job = JOBS[job_name]()
    model = job.model.train().to(torch.bfloat16 if precision == "bfloat16" else torch.float32)
    params = [param for param in model.parameters() if param.requires_grad]
    if implementation in TORCH_IMPLEMENTATIONS:
        optimizer = torch.optim.AdamW(params, lr=1e-7, fused=True)
    else:
        optimizer = fastopt.torch.AdamW(params, lr=1e-7)
        getattr(fastopt.torch, implementation.removesuffix("+compile"))(model, optimizer)
    forward = torch.compile(model, dynamic=False) if "compile" in implementation else model

    def run_step():
        for _ in range(job.accumulation_steps):
            with torch.autocast("cpu", enabled=precision == "autocast"):
                loss = job.compute_loss(forward)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return run_step
