"""Print a hash of the results of each rule and loss, to compare between processors and compilers."""

import hashlib

import numpy as np

import fastopt
from fastopt import losses

OPTIONS = {
    "clip_norm": 9.0,
    "weight_decay": 0.1,
    "ema_decay": 0.9,
    "bounds": (-1, 1),
    "state_dtype": "bfloat16",
}
AVERAGING = {"asgd", "schedulefreeadamw", "schedulefreesgd"}
WHOLE_ARRAYS = AVERAGING | {"adafactor", "lamb", "lars", "prodigy"}


def print_digest(name, arrays):
    print(name, hashlib.sha256(b"".join(np.asarray(array).tobytes() for array in arrays)).hexdigest()[:16])


def main():
    rng = np.random.default_rng(0)
    for dtype in (np.float32, np.float64):
        start, *grads = (rng.random((4, 21, 135)) * 4 - 2).astype(dtype)
        for name, rule in fastopt.RULES.items():
            if name in ("muon", "soap"):  # their products depend on fused multiply-add
                continue
            options = OPTIONS | ({"bounds": None} if name in AVERAGING else {})
            rows = fastopt.RowGrad([3, 0, 3], start[:3], lazy=name not in WHOLE_ARRAYS)
            optimizers = [rule(start.copy()), rule(start.copy(), **options)]
            for opt in optimizers:
                for grad in (*grads, np.asfortranarray(start), rows):
                    opt.step(grad)
            print_digest(name, [opt.params for opt in optimizers])
        targets = np.abs(grads[0]) / 2
        print_digest("squared", losses.mean_squared_error(start, targets))
        print_digest("binary", losses.binary_cross_entropy(start, targets))
        print_digest("labels", losses.softmax_cross_entropy(start, np.arange(21)))
        print_digest("probabilities", losses.softmax_cross_entropy(start, targets))


if __name__ == "__main__":
    main()
