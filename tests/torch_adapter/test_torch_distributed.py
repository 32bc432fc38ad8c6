"""ZeRO, FSDP2, DDP and distributed checkpoints, on two gloo processes."""

import copy
from datetime import timedelta
from pathlib import Path

import pytest

import fastopt
from fastopt import schedules
from subprocesses import run_isolated

torch = pytest.importorskip("torch")

from torch import distributed, nn  # noqa: E402
from torch_scenarios import SHARED_RULES, assert_close, assert_equal  # noqa: E402

pytestmark = pytest.mark.frameworks


def create_network(dtype=torch.float64, width=5):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(width, width + 2), nn.Tanh(), nn.Linear(width + 2, 1)).to(dtype)


def train_steps(model, optimizer, steps=range(3), ranks=(0, 1)):
    """A model that is not distributed takes the batches of both ranks."""
    for step in steps:
        optimizer.zero_grad()
        first = next(model.parameters())
        for rank in ranks:
            x = torch.randn(4, first.shape[1], generator=torch.Generator().manual_seed(2 * step + rank))
            ((model(x.to(first.dtype)) - 3).square().mean() / len(ranks)).backward()
        optimizer.step()


def train_rank(model, optimizer, steps=range(3)):
    train_steps(model, optimizer, steps, [distributed.get_rank()])


def gather_params(model):
    return [item.full_tensor() if hasattr(item, "full_tensor") else item for item in model.parameters()]


def train_single_process(rule, steps=3, dtype=torch.float64, **options):
    model = create_network(dtype)
    optimizer = rule(model.parameters(), **options)
    train_steps(model, optimizer, range(steps))
    return gather_params(model), optimizer.grad_norm


def create_zero_optimizer(rule, model=None, **options):
    from fastopt.torch.distributed import ZeroRedundancyOptimizer

    model = nn.parallel.DistributedDataParallel(model or create_network())
    return model, ZeroRedundancyOptimizer(model.parameters(), rule, **options)


def create_sharded_optimizer(rule, dtype=torch.float64, **options):
    from torch.distributed.fsdp import fully_shard

    model = create_network(dtype)
    fully_shard(model[0])
    fully_shard(model)
    return model, rule(model.parameters(), **options)


def check_clip_norm_covers_all_ranks(_):
    options = {"lr": 0.1, "momentum": 0.5, "clip_norm": 1.0}
    for wrap in (create_zero_optimizer, create_sharded_optimizer):
        model, optimizer = wrap(fastopt.torch.SGD, **options)
        train_rank(model, optimizer)
        norm = getattr(optimizer, "optim", optimizer).grad_norm
        assert_close((gather_params(model), norm), train_single_process(fastopt.torch.SGD, **options))


def check_ranks_skip_or_raise_together(_):
    for wrap in (create_zero_optimizer, create_sharded_optimizer):
        model, optimizer = wrap(fastopt.torch.Adam, nonfinite="skip")
        train_rank(model, optimizer)
        before = copy.deepcopy([item.detach() for item in gather_params(model)])
        for param in model.parameters() if distributed.get_rank() else ():
            param.grad.fill_(torch.nan)
        optimizer.step()
        optimizer.param_groups[0].update(nonfinite="raise", clip_norm=1.0)
        with pytest.raises(FloatingPointError, match="some rank"):
            optimizer.step()
        assert_equal(gather_params(model), before)
        assert getattr(optimizer, "optim", optimizer).skipped_steps == 1


def check_zero_resumes_schedule(_):
    for options in ({}, {"state_dtype": "int8"}):
        options = options | {"lr": schedules.Cosine(0.1, 7)}
        model, optimizer = create_zero_optimizer(fastopt.torch.Adam, **options)
        train_rank(model, optimizer)
        optimizer.consolidate_state_dict()
        saved = [optimizer.state_dict() if distributed.get_rank() == 0 else None]
        distributed.broadcast_object_list(saved)
        model_copy, resumed = create_zero_optimizer(
            fastopt.torch.Adam, copy.deepcopy(model.module), **options
        )
        resumed.load_state_dict(saved[0])
        train_rank(model_copy, resumed, range(3, 6))
        train_rank(model, optimizer, range(3, 6))
        assert_close(gather_params(model_copy), gather_params(model), rtol=1e-6, atol=1e-6)
        assert resumed.optim.step_count == 6


def transfer_checkpoint(directory, source, target, **options):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

    def get_contents(pair):
        states = get_state_dict(*pair, options=StateDictOptions(**options))
        return dict(zip(("model_state_dict", "optim_state_dict"), states, strict=True))

    checkpoint.save(get_contents(source), checkpoint_id=directory)
    loaded = get_contents(target)
    planner = checkpoint.DefaultLoadPlanner(
        allow_partial_load=not isinstance(source[1], fastopt.torch.Optimizer)
    )
    checkpoint.load(loaded, checkpoint_id=directory, planner=planner)
    set_state_dict(*target, **loaded, options=StateDictOptions(**options))


def assert_training_continues_equally(first, second, **tolerances):
    train_rank(*first, range(3, 6))
    train_rank(*second, range(3, 6))
    assert_close(gather_params(first[0]), gather_params(second[0]), **tolerances)


def check_checkpoints_load_in_both_directions(directory):
    for name in sorted(set(SHARED_RULES) - {"Adafactor", "Muon", "Rprop"}):  # torch's Rprop takes no shards
        options = {"momentum": 0.9} if name == "SGD" else {}
        for index, libraries in enumerate([(torch.optim, fastopt.torch), (fastopt.torch, torch.optim)]):
            source, target = (create_sharded_optimizer(getattr(item, name), **options) for item in libraries)
            train_rank(*source)
            transfer_checkpoint(directory / f"{name}{index}", source, target)
            assert_training_continues_equally(source, target)


def check_stateful_optimizer_loads_torch_checkpoint(directory):
    from torch.distributed import checkpoint

    source, target = (create_sharded_optimizer(item.Adam) for item in (torch.optim, fastopt.torch))
    train_rank(*source)
    train_rank(*target, range(7))
    checkpoint.save({"model": source[0], "optimizer": source[1]}, checkpoint_id=directory)
    planner = checkpoint.DefaultLoadPlanner(allow_partial_load=True)
    checkpoint.load({"model": target[0], "optimizer": target[1]}, checkpoint_id=directory, planner=planner)
    assert target[1].step_count == 3
    assert_training_continues_equally(source, target)


def check_shards_resume_with_every_option(directory):
    options = {"lr": schedules.Cosine(0.01, 7), "ema_decay": 0.9, "clip_norm": 1.0}
    for index, (dtype, state_dtype, save_options) in enumerate(
        [
            (torch.float32, None, {"flatten_optimizer_state_dict": True}),
            (torch.bfloat16, "bfloat16", {}),
            (torch.bfloat16, "int8", {}),
        ]
    ):
        source, target = (
            create_sharded_optimizer(fastopt.torch.AdamW, dtype, state_dtype=state_dtype, **options)
            for _ in "ab"
        )
        train_rank(*source)
        transfer_checkpoint(directory / str(index), source, target, **save_options)
        assert_training_continues_equally(source, target, rtol=0, atol=0)
        assert_close(*([item.full_tensor() for item in pair[1].ema_params] for pair in (source, target)))


def check_sharded_state_dict_is_a_copy(_):
    model, optimizer = create_sharded_optimizer(fastopt.torch.Adam)
    train_rank(model, optimizer)
    saved = optimizer.state_dict()["state"][0]["exp_avg"]
    expected = saved.full_tensor()
    train_rank(model, optimizer)
    assert_equal(saved.full_tensor(), expected)


def check_fused_gradients_are_averaged(_):
    from torch.distributed.fsdp import fully_shard

    reference = create_network(width=730)
    train_steps(reference, torch.optim.SGD(reference.parameters(), lr=0.01))
    ddp = nn.parallel.DistributedDataParallel
    for wrap in (ddp, lambda model: ddp(model, gradient_as_bucket_view=True), fully_shard):
        model = wrap(create_network(width=730))
        optimizer = fastopt.torch.SGD(model.parameters(), lr=0.01)
        assert fastopt.torch.fuse_linear(model, optimizer).names
        train_rank(model, optimizer)
        assert_close(gather_params(model), gather_params(reference))


def check_unsupported_combinations_raise(_):
    from torch.distributed.fsdp import FullyShardedDataParallel

    with pytest.raises(TypeError, match="whole tensor"):
        create_sharded_optimizer(fastopt.torch.Muon)
    with pytest.raises(TypeError, match="ZeRO cannot split"):
        create_zero_optimizer(fastopt.torch.Prodigy)
    model = FullyShardedDataParallel(create_network(), device_id=torch.device("cpu"), use_orig_params=True)
    with pytest.raises(TypeError, match="use fully_shard"):
        fastopt.torch.Adam(model.parameters(), clip_norm=1.0).step()


def check_torch_zero_rejects_cross_rank_options(_):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    for options in ({"clip_norm": 1.0}, {"nonfinite": "skip"}):
        with pytest.raises(TypeError, match=r"fastopt\.torch\.distributed\.ZeroRedundancyOptimizer"):
            ZeroRedundancyOptimizer(create_network().parameters(), fastopt.torch.Adam, **options)
    model = nn.parallel.DistributedDataParallel(create_network())
    train_rank(model, ZeroRedundancyOptimizer(model.parameters(), fastopt.torch.Adam))
    assert_close(gather_params(model), train_single_process(fastopt.torch.Adam)[0])


SCENARIOS = [
    check_torch_zero_rejects_cross_rank_options,
    check_unsupported_combinations_raise,
    check_clip_norm_covers_all_ranks,
    check_ranks_skip_or_raise_together,
    check_zero_resumes_schedule,
    check_checkpoints_load_in_both_directions,
    check_stateful_optimizer_loads_torch_checkpoint,
    check_shards_resume_with_every_option,
    check_sharded_state_dict_is_a_copy,
    check_fused_gradients_are_averaged,
]


def run_rank(rank, directory):
    torch.set_num_threads(1)
    store = distributed.FileStore(str(directory / "store"), 2)
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=60)
    )
    for scenario in SCENARIOS:
        scenario(directory / scenario.__name__)
        (directory / f"{scenario.__name__}.{rank}").touch()
    distributed.destroy_process_group()


def run_two_ranks(directory):
    torch.multiprocessing.start_processes(run_rank, (Path(directory),), 2, start_method="fork")


def test_two_ranks(tmp_path):
    """One pair of processes serves all scenarios, as starting it takes longer than they do."""
    run_isolated(run_two_ranks, str(tmp_path), GLOO_SOCKET_IFNAME="lo")
    assert len(list(tmp_path.glob("*.[01]"))) == 2 * len(SCENARIOS)
