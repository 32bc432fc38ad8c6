"""Fine-tune pretrained models with torch and with `optimize_model`, and compare held-out results by seed.

python bench/fine_tuning_quality.py classifier language-model

The classifier is all-MiniLM-L6-v2, which learns to name the package of the standard library that a docstring
comes from. The language model is distilgpt2, which learns Python's language reference. Both data sets are
part of Python, and the learning rate decays linearly to zero.
"""

import argparse
import ast
import random
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean, stdev

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import fastopt.torch

ENCODER, DECODER = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
PACKAGES = ("asyncio", "email", "importlib", "logging", "tkinter", "unittest")
DOCUMENTED_NODES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def read_docstrings(package):
    paths = (Path(sysconfig.get_path("stdlib")) / package).rglob("*.py")
    nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_bytes())))
    docstrings = (ast.get_docstring(node) for node in nodes if isinstance(node, DOCUMENTED_NODES))
    return sorted({" ".join(docstring.split()) for docstring in docstrings if docstring})


def load_classifier_data():
    """Return the training set and the test set, as the model's keyword arguments with one row per example."""
    generator, examples = random.Random(0), []
    for label, package in enumerate(PACKAGES):
        texts = read_docstrings(package)
        examples += [(text, label) for text in generator.sample(texts, min(len(texts), 200))]
    generator.shuffle(examples)
    texts, labels = zip(*examples, strict=True)
    tokenizer = AutoTokenizer.from_pretrained(ENCODER)
    data = tokenizer(list(texts), padding=True, truncation=True, max_length=24, return_tensors="pt")
    return split_rows({**data, "labels": torch.tensor(labels)}, 320)


def load_language_data():
    text = " ".join("\n".join(topics.values()).split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(DECODER)(text, verbose=False).input_ids)
    rows = tokens.unfold(0, 48, 48)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return split_rows({"input_ids": rows, "labels": rows}, 32)


def split_rows(data, test_count):
    return select_rows(data, slice(test_count, None)), select_rows(data, slice(test_count))


def select_rows(data, index):
    return {name: tensor[index] for name, tensor in data.items()}


TASKS = {  # the model, the data, the batch size and the default number of steps
    "classifier": (
        lambda: AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=len(PACKAGES)),
        load_classifier_data,
        16,
        160,
    ),
    "language-model": (lambda: AutoModelForCausalLM.from_pretrained(DECODER), load_language_data, 2, 60),
}


def fine_tune(model, data, batch_size, step_count, use_fastopt, autocast):
    library, options = (fastopt.torch, {}) if use_fastopt else (torch.optim, {"fused": True})
    optimizer = library.AdamW(model.parameters(), lr=2e-4, **options)
    if use_fastopt:
        fastopt.torch.optimize_model(model, optimizer)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, step_count)
    row_count = len(data["labels"])
    order = torch.cat([torch.randperm(row_count) for _ in range(batch_size * step_count // row_count + 1)])
    model.train()
    for indices in order.split(batch_size)[:step_count]:
        with torch.autocast("cpu", enabled=autocast):
            loss = model(**select_rows(data, indices)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()


@torch.no_grad()
def evaluate_model(model, data):
    output = model.eval()(**data)
    metrics = {"loss": output.loss.item()}
    if output.logits.ndim == 2:
        metrics["accuracy"] = (output.logits.argmax(1) == data["labels"]).float().mean().item()
    return metrics


def report_quality(task, implementations, seeds, step_count, autocast):
    load_model, load_data, batch_size, default_step_count = TASKS[task]
    training_data, test_data = load_data()
    print(f"{task}: {len(training_data['labels'])} rows; untrained {evaluate_model(load_model(), test_data)}")
    for implementation in implementations:
        results = []
        for seed in seeds:
            torch.manual_seed(seed)
            model, use_fastopt = load_model(), implementation == "fastopt"
            fine_tune(
                model, training_data, batch_size, step_count or default_step_count, use_fastopt, autocast
            )
            results.append(evaluate_model(model, test_data))
        for metric in results[0]:
            values = [result[metric] for result in results]
            summary = f"{mean(values):.4f} +- {stdev(values):.4f}"
            print(
                f"{implementation:10}{metric:10}{summary}  ",
                *(f"{value:.4f}" for value in values),
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument(
        "--implementations", nargs="+", choices=["torch", "fastopt"], default=["torch", "fastopt"]
    )
    parser.add_argument("--steps", type=int)
    parser.add_argument("--autocast", action="store_true")
    arguments = parser.parse_args()
    for task in arguments.tasks:
        report_quality(task, arguments.implementations, range(3), arguments.steps, arguments.autocast)


if __name__ == "__main__":
    main()
