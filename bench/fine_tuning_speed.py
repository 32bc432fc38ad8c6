"""Time one training step of each job, with torch and fastopt interleaved, or measure its peak memory.

python bench/fine_tuning_speed.py distilbert-8x128 minilm-16x64
python bench/fine_tuning_speed.py distilbert-2x32 --precision autocast
python bench/fine_tuning_speed.py distilbert-8x128 --memory
python bench/fine_tuning_speed.py --trainer
"""

import argparse
import os
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise
from statistics import median
from tempfile import TemporaryDirectory

os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # torch reads this at its first allocation.

import torch

from fastopt._runtime.timing import TimedFunction, time_interleaved
from fine_tuning_jobs import IMPLEMENTATIONS, JOBS, PRECISIONS, TORCH_IMPLEMENTATIONS, create_step


def report_speed(job_name, implementations, precision, round_count):
    """Print the time of a step, the speedup over the faster torch implementation, and the last loss."""
    torch.compiler.reset()  # The graphs of earlier jobs would count towards the recompilation limit.
    steps = {name: create_step(job_name, name, precision) for name in implementations}
    losses = {}

    def run_step(name):
        losses[name] = steps[name]()

    seconds = time_interleaved({name: TimedFunction(partial(run_step, name)) for name in steps}, round_count)
    torch_seconds = min((seconds[name] for name in TORCH_IMPLEMENTATIONS if name in seconds), default=None)
    for name in implementations:
        speedup = "" if torch_seconds is None else f"{torch_seconds / seconds[name]:6.2f}x"
        print(f"{job_name:26}{name:24}{1e3 * seconds[name]:10.2f} ms{speedup}  loss {losses[name]:.4f}")


def time_trainer_step(use_fastopt):
    """Return the median seconds of a step of Trainer on DistilBERT, with default arguments and 128 tokens."""
    from transformers import Trainer, TrainerCallback, TrainingArguments

    from fastopt.torch.trainer import OptimizeModelCallback, get_optimizer_cls_and_kwargs

    end_times = []

    class Timer(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            end_times.append(time.perf_counter())

    examples = [{"input_ids": torch.randint(1000, 30000, (128,)), "labels": index % 2} for index in range(32)]
    with TemporaryDirectory() as directory:
        arguments = TrainingArguments(
            directory, max_steps=4, use_cpu=True, save_strategy="no", disable_tqdm=True
        )
        Trainer(
            JOBS["distilbert-8x128"]().model,
            arguments,
            train_dataset=examples,
            optimizer_cls_and_kwargs=get_optimizer_cls_and_kwargs(arguments) if use_fastopt else None,
            callbacks=[Timer(), OptimizeModelCallback()] if use_fastopt else [Timer()],
        ).train()
    return median(end - start for start, end in pairwise(end_times))


def report_trainer_speed(round_count):
    contenders = {
        name: TimedFunction(partial(time_trainer_step, name == "fastopt"), self_timed=True)
        for name in ("torch", "fastopt")
    }
    seconds = time_interleaved(contenders, round_count)
    for name, value in seconds.items():
        print(f"{'Trainer':26}{name:24}{1e3 * value:10.2f} ms{seconds['torch'] / value:6.2f}x")


def measure_peak_bytes(job_name, implementation, precision):
    """Return the peak resident memory of this process after three steps."""
    run_step = create_step(job_name, implementation, precision)
    for _ in range(3):
        run_step()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def report_memory(job_name, implementations, precision):
    for name in implementations:
        with ProcessPoolExecutor(1) as executor:
            peak_bytes = executor.submit(measure_peak_bytes, job_name, name, precision).result()
        print(f"{job_name:26}{name:24}{peak_bytes / 1e6:10.0f} MB")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", choices=JOBS)
    parser.add_argument("--implementations", nargs="+", choices=IMPLEMENTATIONS, default=IMPLEMENTATIONS[:4])
    parser.add_argument("--precision", choices=PRECISIONS, default="float32")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--memory", action="store_true", help="measure each one in a new process")
    parser.add_argument("--trainer", action="store_true", help="time DistilBERT under Trainer, in float32")
    arguments = parser.parse_args()
    if arguments.trainer:
        report_trainer_speed(arguments.rounds)
    for job_name in arguments.jobs:
        if arguments.memory:
            report_memory(job_name, arguments.implementations, arguments.precision)
        else:
            report_speed(job_name, arguments.implementations, arguments.precision, arguments.rounds)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
