"""Which cases docs/performance.md shows, and under what names."""

from settings import ALL_THREADS
from tables import format_cells, format_markdown


def get_test_ids(function, labels):
    return {
        f"bench/{function}[{case}]" if case else f"bench/{function}": label for case, label in labels.items()
    }


WHOLE = "test_whole_step.py::test_whole_step"
BY_SIZE, BY_MODEL = "test_step.py::test_adam_by_size", "test_step.py::test_adam_by_model"
LOW_PRECISION, SPECIAL = (
    "test_low_precision.py::test_against_float32",
    "test_special_rules.py::test_large_arrays",
)
AGAINST_THE_FASTEST = ["fastopt", "Fastest peer", "Ratio"]

# For each marker of the page: its columns, and its cases.
TABLES = {
    "NumPy": (
        [
            "fastopt",
            "fastopt, with NumPy's matmuls",
            "torch eager",
            "torch.compile",
            "Ratio",
            "Of peak",
            "Of bandwidth",
        ],
        get_test_ids(
            WHOLE,
            {
                "50K-32": "50 K parameters, batch 32",
                "500K-32": "500 K, batch 32",
                "5M-32": "5 M, batch 32",
                "18M-1": "18 M, batch 1",
                "18M-32": "18 M, batch 32",
                "18M-64": "18 M, batch 64",
                "18M-128": "18 M, batch 128",
                "18M-512": "18 M, batch 512",
                "50M-32": "50 M, batch 32",
                "5M-4096": "5 M, batch 4,096",
            },
        ),
    ),
    "MLP": (
        ["fastopt", "fastopt, Python loop", "JAX", "Ratio", "Of peak"],
        get_test_ids(
            "test_small_networks.py::test_epoch",
            {
                "20-64-64-4-64-float32": "20-64-64-4, batch 64",
                "54-100-7-200-float32": "54-100-7, batch 200",
                "32-256-256-10-256-float32": "32-256-256-10, batch 256",
                "784-256-128-10-128-float32": "784-256-128-10, batch 128",
                "37-83-51-5-1-float32": "37-83-51-5, batch 1",
                "37-83-51-5-16-float32": "the same, batch 16",
                "37-83-51-5-100-float32": "the same, batch 100",
                "37-83-51-5-1024-float32": "the same, batch 1,024",
                "20-64-64-4-64-float64": "20-64-64-4, batch 64, float64",
                "131-301-77-3-50-float64": "131-301-77-3, batch 50, float64",
            },
        )
        | get_test_ids(
            "test_small_networks.py::test_many_models",
            {
                "20-64-64-4-64": "16 models of 20-64-64-4, batch 64",
                "54-100-7-200": "16 models of 54-100-7, batch 200",
            },
        ),
    ),
    "scikit-learn": (
        ["fastopt", "scikit-learn", "Ratio"],
        get_test_ids(
            "test_estimators.py::test_sklearn_fit",
            {
                "small": "20-64-64-4, batch 64",
                "small-float64": "the same, float64",
                "defaults": "20-100-4, batch 200 (the defaults)",
                "defaults-float64": "the same, float64",
                "fashion": "784-300-100-10 on Fashion-MNIST, batch 200",
                "sparse": "sparse input with 10,000 columns",
            },
        ),
    ),
    "update": (
        AGAINST_THE_FASTEST,
        get_test_ids(
            BY_SIZE,
            {
                f"float32-{ALL_THREADS}-1024": "Adam, 1 Ki elements",
                f"float32-{ALL_THREADS}-1048576": "Adam, 1 Mi",
                f"float32-{ALL_THREADS}-33554432": "Adam, 32 Mi",
            },
        )
        | get_test_ids(
            BY_MODEL,
            {
                "MLP 784-256-128-10": "Adam, 235 K in 6 arrays",
                "200 arrays of 4 Ki": "Adam, 200 arrays of 4 Ki",
            },
        )
        | get_test_ids(
            "test_adapters.py::test_torch_step",
            {
                f"Adam-transformer-{ALL_THREADS}": "`fastopt.torch.Adam`, 149 K in 52 tensors",
            },
        )
        | get_test_ids(
            "test_options.py::test_rows", {"uniform-adam": "Adam, 4,096 rows of a 1,000,000 x 64 table"}
        )
        | get_test_ids(
            "test_options.py::test_whole_update", {"32 Mi": "clip + AdamW + EMA + zero_grad, 32 Mi"}
        ),
    ),
    "low precision": (
        AGAINST_THE_FASTEST,
        get_test_ids(
            LOW_PRECISION,
            {
                "float32, bfloat16 state-32 Mi": "float32, with bfloat16 state",
                "float32, int8 state-32 Mi": "float32, with int8 state",
                "bfloat16, int8 state-32 Mi": "bfloat16, with int8 state",
                "bfloat16, stochastic, int8 state-32 Mi": "the same, rounded stochastically",
            },
        )
        | get_test_ids(
            "test_low_precision.py::test_against_master_copies",
            {
                "bfloat16-32 Mi": "bfloat16, against float32 master copies",
            },
        ),
    ),
    "rules": (
        AGAINST_THE_FASTEST,
        get_test_ids(
            SPECIAL,
            {
                "8 x 2048 x 2048-adafactor": "Adafactor",
                "8 x 2048 x 2048-lamb": "LAMB",
                "8 x 2048 x 2048-schedulefreeadamw": "ScheduleFreeAdamW",
                "8 x 2048 x 2048-prodigy": "Prodigy",
            },
        )
        | get_test_ids(
            "test_special_rules.py::test_matrices",
            {
                "muon-a block of width 768": "Muon, a transformer block of width 768",
                "soap-a block of width 384": "SOAP, one of width 384",
            },
        )
        | get_test_ids(
            "test_custom_rule.py::test_custom_adam", {"float32-33554432": "Adam by `define_rule`"}
        ),
    ),
    "around": (
        AGAINST_THE_FASTEST,
        get_test_ids(
            "test_losses.py::test_loss",
            {
                "softmax_cross_entropy-(64, 10)-float32": "softmax cross-entropy and its gradient, 64 x 10",
                "softmax_cross_entropy-(512, 1000)-float32": "the same, 512 x 1,000",
            },
        )
        | get_test_ids(
            "test_fit.py::test_schedule", {"Cosine": "Adam on 1 Ki elements under a cosine schedule"}
        )
        | get_test_ids(
            "test_fit.py::test_softmax_regression", {"32": "`fit` of a softmax regression, batch 32"}
        )
        | get_test_ids("test_adapters.py::test_scipy_minimize", {"100000": "SciPy, 100,000 variables"})
        | get_test_ids(
            "test_tuning.py::test_random_search_against_optuna", {"": "random search of empty trials"}
        ),
    ),
}
TESTS = [test for _, labels in TABLES.values() for test in labels]


def fill_tables(text, results):
    """Fill in, between its markers, each table whose cases have all been measured."""
    for marker, (columns, labels) in TABLES.items():
        if all(test in results for test in labels):
            rows = [format_cells(results[test]) | {"Case": label} for test, label in labels.items()]
            before, opening, rest = text.partition(f"<!-- table: {marker} -->\n")
            table, after = format_markdown(rows, ["Case", *columns]), rest[rest.index("<!-- end") :]
            text = f"{before}{opening}\n{table}\n{after}"
    return text
