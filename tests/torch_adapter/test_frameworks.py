"""Lightning, Fabric and the Trainer of transformers, on tiny random models."""

import copy

import pytest
from fusion_fixtures import no_size_thresholds  # noqa: F401

import fastopt
from fastopt import schedules

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch_scenarios import assert_close, assert_equal  # noqa: E402

from fastopt.torch._lazy import is_compact  # noqa: E402

pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.usefixtures("one_torch_thread", "no_size_thresholds"),
    pytest.mark.filterwarnings("ignore"),  # The frameworks warn about workers and devices.
]


def run_lightning(output_directory, epochs, resume=None, precision="32-true", **options):
    import lightning
    from lightning.pytorch.callbacks import LearningRateMonitor
    from lightning.pytorch.loggers import CSVLogger

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layer, self.observations = nn.Linear(300, 3), []

        def training_step(self, batch, _):
            wrapper = self.optimizers()
            self.observations.append((wrapper.step_count, len(wrapper.state), wrapper.grad_norm is not None))
            return (self.layer(batch) - 1).square().mean()

        def configure_optimizers(self):
            return fastopt.torch.AdamW(self.parameters(), clip_norm=1.0, **options)

    module, monitor = Module(), LearningRateMonitor("step")
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        precision=precision,
        callbacks=[monitor],
        logger=CSVLogger(output_directory),
        log_every_n_steps=1,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, torch.utils.data.DataLoader(torch.randn(8, 300), batch_size=4), ckpt_path=resume)
    return module, monitor, trainer.checkpoint_callback.best_model_path


def test_lightning_wrapper_exposes_state_and_logs_schedule(tmp_path):
    schedule = schedules.Cosine(0.01, 5)
    module, monitor, _ = run_lightning(tmp_path, 2, lr=schedule)
    assert module.observations == [(0, 0, False), (1, 2, True), (2, 2, True), (3, 2, True)]
    assert monitor.lrs["lr-AdamW"] == [schedule(step) for step in range(4)]


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_lightning_resumes_in_bfloat16(tmp_path, state_dtype):
    options = {"precision": "bf16-true", "state_dtype": state_dtype, "lr": schedules.Cosine(1e-3, 9)}
    uninterrupted = run_lightning(tmp_path, 4, **options)[0]
    resumed = run_lightning(tmp_path, 4, run_lightning(tmp_path, 2, **options)[2], **options)[0]
    assert uninterrupted.layer.weight.dtype == torch.bfloat16
    assert resumed.observations[0][:2] == (4, 2)
    assert_equal(resumed.state_dict(), uninterrupted.state_dict())


def test_fabric_saves_and_loads_fused_model(tmp_path):
    import lightning

    fabric, layer = lightning.Fabric(accelerator="cpu"), nn.Linear(800, 800)
    inner_optimizer = fastopt.torch.Adam(layer.parameters(), ema_decay=0.5)
    model, optimizer = fabric.setup(layer, inner_optimizer)
    fastopt.torch.fuse_linear(model, optimizer)
    for step in range(3):
        if step == 2:
            fabric.save(tmp_path / "saved", {"optimizer": optimizer})
        fabric.backward(model(torch.ones(800)).sum())
        optimizer.step()
    assert is_compact(layer.weight.grad)
    assert optimizer.state is inner_optimizer.state
    assert optimizer.ema_params[0] is inner_optimizer.state[layer.weight]["ema"]
    assert optimizer.step_count == 3
    fabric.load(tmp_path / "saved", {"optimizer": optimizer})
    assert optimizer.step_count == optimizer.state[layer.weight]["step"] == 2


def create_language_model(dtype=torch.float32, lora=False):
    import transformers

    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=211, n_positions=32, n_embd=64, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config).to(dtype)
    if lora:
        import peft

        lora_config = peft.LoraConfig(
            r=4, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM"
        )
        model = peft.get_peft_model(model, lora_config)
    return model


def create_arguments(output_directory, **overrides):
    import transformers

    options = {
        "max_steps": 6,
        "save_steps": 3,
        "logging_steps": 1,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 2,
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
    }
    return transformers.TrainingArguments(output_directory, **options | overrides)


def create_trainer(model, arguments, **options):
    import transformers

    texts = torch.randint(20, (16, 5), generator=torch.Generator().manual_seed(0))
    examples = [{"input_ids": text, "labels": text} for text in texts]
    return transformers.Trainer(model, arguments, train_dataset=examples, eval_dataset=examples, **options)


def run_trainer(output_directory, model, optimizer, resume=None):
    trainer = create_trainer(model, create_arguments(output_directory), optimizers=(optimizer, None))
    trainer.train(resume_from_checkpoint=resume)
    return [(entry["loss"], entry["grad_norm"]) for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("lora", [False, True])
def test_trainer_with_fuse_linear_matches_torch(tmp_path, lora):
    model, reference = create_language_model(lora=lora), create_language_model(lora=lora)
    optimizer = fastopt.torch.AdamW(model.parameters(), eps=1e-4)
    handle = fastopt.torch.fuse_linear(model, optimizer)
    logs = run_trainer(tmp_path, reference, torch.optim.AdamW(reference.parameters(), eps=1e-4))
    assert_close(run_trainer(tmp_path, model, optimizer), logs, rtol=1e-3, atol=0)
    assert_close(model.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-6)
    assert len(handle.names) == 7  # Under LoRA, two adapter layers replace the two frozen embeddings.


@pytest.mark.parametrize(("lora", "state_dtype"), [(False, None), (False, "int8"), (True, "int8")])
def test_trainer_resumes_bfloat16_model(tmp_path, lora, state_dtype):
    models = create_language_model(torch.bfloat16, lora), create_language_model(torch.bfloat16, lora)
    before = copy.deepcopy(models[0].state_dict())
    for model, resume in zip(models, [None, tmp_path / "checkpoint-3"], strict=True):
        optimizer = fastopt.torch.AdamW(model.parameters(), state_dtype=state_dtype)
        fastopt.torch.fuse_linear(model, optimizer)
        run_trainer(tmp_path, model, optimizer, resume)
        assert optimizer.step_count == 6
    assert_equal(models[0].state_dict(), models[1].state_dict())
    assert not all(torch.equal(before[name], value) for name, value in models[0].state_dict().items())


def test_trainer_rejects_second_schedule(tmp_path):
    model = create_language_model()
    with pytest.raises(TypeError, match="LambdaLR"):
        run_trainer(tmp_path, model, fastopt.torch.AdamW(model.parameters(), lr=schedules.Cosine(0.01, 6)))


def create_recipe_trainer(model, arguments, optimizer_cls=fastopt.torch.AdamW, **callback_options):
    from fastopt.torch.trainer import OptimizeModelCallback, get_optimizer_cls_and_kwargs

    return create_trainer(
        model,
        arguments,
        optimizer_cls_and_kwargs=get_optimizer_cls_and_kwargs(arguments, optimizer_cls),
        callbacks=[OptimizeModelCallback(**callback_options)],
    )


@pytest.mark.parametrize("resume", [False, True])
def test_trainer_recipe_keeps_groups_and_arguments_and_resumes_stock_checkpoint(tmp_path, resume):
    options = {"learning_rate": 2e-3, "weight_decay": 0.3, "adam_beta1": 0.7, "adam_epsilon": 1e-4}
    model, reference = create_language_model(), create_language_model()
    create_trainer(reference, create_arguments(tmp_path / "stock", **options)).train()
    arguments = create_arguments(tmp_path / "fastopt", **options)
    trainer = create_recipe_trainer(model, arguments, optimize=fastopt.torch.fuse_linear)
    trainer.train(tmp_path / "stock/checkpoint-3" if resume else None)
    assert [group["weight_decay"] for group in trainer.optimizer.param_groups] == [0.3, 0]
    assert_close(model.state_dict(), reference.state_dict(), rtol=1e-4, atol=2e-6)
    assert type(model.lm_head) is nn.Linear


SCHEDULE_FREE_TRAINER_CASES = {
    "steps": {},
    "epochs": {"save_strategy": "epoch"},
    "best": {"eval_strategy": "steps", "eval_steps": 3, "max_steps": 7, "load_best_model_at_end": True},
}


@pytest.mark.parametrize("case", SCHEDULE_FREE_TRAINER_CASES)
def test_trainer_recipe_exports_schedule_free_evaluation_weights(tmp_path, case):
    from safetensors.torch import load_file

    def train(resume=None):
        model = create_language_model()
        options = SCHEDULE_FREE_TRAINER_CASES[case]
        arguments = create_arguments(tmp_path, learning_rate=0.01, lr_scheduler_type="constant", **options)
        trainer = create_recipe_trainer(model, arguments, fastopt.torch.ScheduleFreeAdamW)
        trainer.train(resume)
        exported = copy.deepcopy(model.state_dict())
        trainer.optimizer.eval()
        assert_equal(model.state_dict(), exported)
        return exported, trainer.state.best_model_checkpoint or tmp_path / "checkpoint-6"

    exported, checkpoint = train()
    saved = load_file(f"{checkpoint}/model.safetensors")
    assert_equal(saved, {name: exported[name] for name in saved})
    if case == "steps":
        assert_equal(train(tmp_path / "checkpoint-3")[0], exported)


@pytest.mark.parametrize("save_weights_only", [False, True])
@pytest.mark.parametrize("every_n_train_steps", [None, 3])
def test_lightning_recipe_validates_and_saves_evaluation_weights(
    tmp_path, save_weights_only, every_n_train_steps
):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    from fastopt.torch.lightning import OptimizeModelCallback

    torch.manual_seed(0)
    layer, data = nn.Linear(40, 30).double(), torch.randn(16, 40).double()
    reference, expected, validated = copy.deepcopy(layer), {}, {}
    optimizer = fastopt.torch.ScheduleFreeAdamW(reference.parameters(), lr=0.1)
    for step, batch in enumerate(2 * data.split(4), 1):
        optimizer.train()
        optimizer.zero_grad()
        (reference(batch) - 1).square().mean().backward()
        optimizer.step()
        optimizer.eval()
        expected[step] = reference.weight.detach().clone()

    class Module(lightning.LightningModule):
        def training_step(self, batch, _):
            return (self.layer(batch) - 1).square().mean()

        def validation_step(self, batch, _):
            validated[self.global_step] = self.layer.weight.clone()

        def configure_optimizers(self):
            return fastopt.torch.ScheduleFreeAdamW(self.parameters(), lr=0.1)

    def fit(resume=None):
        module, callback = Module(), OptimizeModelCallback()
        module.layer = copy.deepcopy(layer)
        options = {"save_weights_only": save_weights_only, "every_n_train_steps": every_n_train_steps}
        saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, enable_version_counter=False, **options)
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=2, val_check_interval=2, logger=False, callbacks=[callback, saver]
        )
        loader = torch.utils.data.DataLoader(data, batch_size=4)
        trainer.fit(module, loader, loader, ckpt_path=resume)
        assert callback.handles[0].names == ["layer"]
        assert_close(module.layer.weight.detach(), expected[8])

    fit()
    steps = [2, 4, 6, 8]
    assert_close([validated[step] for step in steps], [expected[step] for step in steps])
    for step in [3, 6] if every_n_train_steps else [4, 8]:
        assert_close(torch.load(tmp_path / f"step={step}.ckpt")["state_dict"]["layer.weight"], expected[step])
    if not (save_weights_only or every_n_train_steps):
        fit(tmp_path / "step=4.ckpt")
