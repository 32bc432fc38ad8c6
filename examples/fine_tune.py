"""Fine-tune distilgpt2 in a fraction of torch's memory. It needs transformers, and downloads 350 MB.

    python examples/fine_tune.py                  # bfloat16 weights, int8 state, no stored gradients
    python examples/fine_tune.py --setup torch    # float32 and torch's fused AdamW, to compare
    python examples/fine_tune.py --text mine.txt

Without --text, it learns Python's language reference.
"""

import argparse
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer, GPT2LMHeadModel

import fastopt.torch

MODEL = "distilbert/distilgpt2"
SEQUENCE_LENGTH = 64
SETUPS = {  # the weights' dtype, and the optimizer's options
    "small": (torch.bfloat16, {"state_dtype": "int8", "param_rounding": "stochastic"}),
    "int8": (torch.float32, {"state_dtype": "int8"}),
    "float32": (torch.float32, {}),
    "torch": (torch.float32, {"fused": True}),
}


def split_text(text):
    """Return the training and test sets, each of shape (row_count, SEQUENCE_LENGTH)."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.tensor(tokenizer(" ".join(text.split()), verbose=False).input_ids)
    if len(tokens) < 10 * SEQUENCE_LENGTH:
        raise SystemExit(f"the text has {len(tokens)} tokens, and needs at least {10 * SEQUENCE_LENGTH}")
    rows = tokens.unfold(0, SEQUENCE_LENGTH, SEQUENCE_LENGTH)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    test_count = min(len(rows) // 10, 16)
    return rows[test_count:], rows[:test_count]


def compute_loss(model, row):
    return model(row[None], labels=row[None], use_cache=False).loss


@torch.no_grad()
def compute_test_loss(model, rows):
    model.eval()
    return sum(compute_loss(model, row).item() for row in rows) / len(rows)


def fine_tune(model, setup, train_rows, test_rows, steps, seed=0):
    """Return the test loss before and after training, and the seconds per step."""
    options = SETUPS[setup][1]
    if setup == "torch":
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, **options)
    else:
        optimizer = fastopt.torch.AdamW(model.parameters(), lr=1e-4, seed=seed, **options)
        fastopt.torch.optimize_model(model, optimizer)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    initial_loss = compute_test_loss(model, test_rows)

    torch.manual_seed(seed)
    model.train()
    start = time.perf_counter()
    for row in train_rows[torch.randint(len(train_rows), (steps,))]:
        compute_loss(model, row).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    seconds = (time.perf_counter() - start) / steps
    return initial_loss, compute_test_loss(model, test_rows), seconds


def main(setup="small", steps=100, seed=0, text=None):
    content = text.read_text("utf-8") if text else "\n".join(topics.values())
    train_rows, test_rows = split_text(content)
    model = GPT2LMHeadModel.from_pretrained(MODEL, dtype=SETUPS[setup][0])
    initial_loss, final_loss, seconds = fine_tune(model, setup, train_rows, test_rows, steps, seed)
    print(f"test loss {initial_loss:.3f} -> {final_loss:.3f}, at {seconds:.2f} s per step")
    return final_loss


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--setup", choices=SETUPS, default="small")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--text", type=Path, help="a UTF-8 file")
    main(**vars(parser.parse_args()))
