"""One sample of each kind of object that a user can store, and how to resume it after loading.

Run as a script, this writes `<name>.zip` beside it: the samples, and the values that the same release resumed
them to. A second argument chooses samples by a regular expression.

Stored pickles name this module, its classes, `halving_rate` and `squared_error`, and tuning directories
record the source of `init`, `train` and `objective`. None of these may change.
"""

import pickle
import re
import shutil
import sys
import tempfile
from collections import namedtuple
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import joblib
import numpy as np

import fastopt
from fastopt import Group, RowGrad, schedules, tune

RULES = {
    "sgd": {"momentum": 0.8, "dampening": 0.1},
    "momentum": {"lr_in_momentum": True},
    "nesterov": {},
    "adagrad": {"lr_decay": 0.01, "initial_accumulator_value": 0.25},
    "rmsprop": {"centered": True, "momentum": 0.5, "eps_in_sqrt": True},
    "adadelta": {"rho": 0.8},
    "adam": {"eps_hat": True},
    "adamw": {"betas": (0.8, 0.9)},
    "amsgrad": {"bias_correction": False},
    "adabound": {"final_lr": 0.02},
    "amsbound": {"gamma": 0.1},
    "adamax": {},
    "nadam": {"momentum_decay": 0.1},
    "radam": {"betas": (0.9, 0.9)},
    "lion": {},
    "adabelief": {"eps_root": 1e-6},
}
OPTIONS = {
    "clip_norm": 3.0,
    "clip_value": 0.4,
    "weight_decay": 0.05,
    "bounds": (-1.0, 1.5),
    "ema_decay": 0.9,
    "nonfinite": "skip",
}
Layer = namedtuple("Layer", "w b")
X = np.sin(np.arange(120.0)).reshape(40, 3)
SAMPLES = {}
"""By name: `create()`, `store(made, path)`, `load(path)` and `resume(loaded)`, which returns plain values."""


def halving_rate(step):
    return 0.1 * 0.5**step


def dump_pickle(value, path):
    path.write_bytes(pickle.dumps(value, 5))


def load_pickle(path):
    return pickle.loads(path.read_bytes())


def dump_with_views(value, path):
    path.write_bytes(fastopt.dumps(value))


def add_pickle_samples(name, create, resume):
    SAMPLES[f"{name}.pkl"] = create, dump_pickle, load_pickle, resume
    SAMPLES[f"{name}.joblib"] = create, joblib.dump, joblib.load, resume


def create_params():
    w = np.asfortranarray(np.linspace(-1, 1, 6).reshape(2, 3))
    return {"layer": Layer(w, np.ones(2, np.float32)), "narrow": np.linspace(0, 1, 70, dtype=np.float32)}


def create_optimizer(name, params, *lr, **settings):
    narrow = Group(params["narrow"], lr=0.01, state_dtype="bfloat16", seed=3, maximize=True)
    return fastopt.RULES[name]({"layer": params["layer"], "narrow": narrow}, *lr, **settings)


def run_steps(opt, steps):
    for _ in range(steps):
        layer, narrow = opt.params["layer"], opt.params["narrow"]
        opt.step({"layer": Layer(layer.w**3 - 0.5, layer.b - 0.7), "narrow": narrow**2 - 0.3})
    return opt


def create_trained_optimizer(name):
    plateau = schedules.ReduceOnPlateau(0.02)
    plateau.update(1.0)
    lr = schedules.Join([schedules.Warmup(schedules.Cosine(0.05, 9), 2), plateau], [5])
    opt = run_steps(create_optimizer(name, create_params(), lr, **RULES[name], **OPTIONS), 3)
    opt.step({"layer": Layer(np.full((2, 3), np.nan), None), "narrow": None})
    opt.step({"layer": None, "narrow": np.ones(70)})
    return opt


def resume_optimizer(opt):
    run_steps(opt, 4)
    saved = opt.state_dict()
    values = {"counts": [opt.step_count, opt.skipped_steps], "lr": opt.groups[0].current_lr}
    for kind, tree in [("value", opt.params), ("ema", opt.ema_params)]:
        values |= {f"{kind} w": tree["layer"].w, f"{kind} b": tree["layer"].b, f"{kind} n": tree["narrow"]}
    for index, entry in enumerate(saved["state"].values()):
        values |= {f"{name} {index}": value for name, value in entry.items() if name != "ema"}
    for index, group in enumerate(saved["groups"]):
        values |= {f"{name} of group {index}": value for name, value in group.items() if name != "lr"}
    return values


def load_checkpoint(name, path):
    opt = create_optimizer(name, create_params())
    opt.load(path)
    return opt


def store_state_dict(opt, path):
    dump_pickle((opt.params, opt.state_dict()), path)


def load_state_dict(name, path):
    params, saved = load_pickle(path)
    opt = create_optimizer(name, params)
    opt.load_state_dict(saved)
    return opt


for name in RULES:
    create = partial(create_trained_optimizer, name)
    SAMPLES[f"{name}.npz"] = create, fastopt.Optimizer.save, partial(load_checkpoint, name), resume_optimizer
    SAMPLES[f"{name}.dict"] = create, store_state_dict, partial(load_state_dict, name), resume_optimizer
    SAMPLES[f"{name}.pkl"] = create, dump_pickle, load_pickle, resume_optimizer


class Model:
    """Holds its weights in the container that its optimizer was built on."""

    def __init__(self, name="adam"):
        self.weights = [np.linspace(0, 1, 3), np.ones(2, np.float32)]
        self.opt = fastopt.RULES[name](self.weights, halving_rate)
        self.first_group = self.opt.groups[0]
        self.train()

    def train(self):
        for _ in range(3):
            self.opt.step([weight - 0.25 for weight in self.weights])
        return {"w0": self.weights[0], "w1": self.weights[1], "rate": self.first_group.current_lr}


class Raveled:
    """Its optimizer alone holds a view of its matrix."""

    def __init__(self):
        self.w = np.ones((2, 3))
        self.opt = fastopt.Momentum([self.w.ravel()], 0.1)
        self.train()

    def train(self):
        self.opt.step([self.w.ravel() * 2])
        return {"w": self.w}


class Counting(fastopt.Adam):
    note = None


def create_subclass_instance():
    opt = Counting(np.ones(2), 0.1)
    opt.note = "kept"
    return opt


def resume_subclass_instance(opt):
    opt.step(np.ones(2))
    return {"w": opt.params, "note": opt.note, "class": type(opt).__name__}


for name in RULES:
    SAMPLES[f"{name}.joblib"] = partial(Model, name), joblib.dump, joblib.load, Model.train
SAMPLES["model.pkl"] = Model, dump_pickle, load_pickle, Model.train
SAMPLES["raveled.pkl"] = Raveled, dump_pickle, load_pickle, Raveled.train
SAMPLES["subclass.pkl"] = create_subclass_instance, dump_pickle, load_pickle, resume_subclass_instance


def create_small_objects():
    return {
        "group": Group([np.ones(2)], lr=0.5),
        "rows": RowGrad([1, 1], [2.0, 3.0]),
        "split": fastopt.split(X, seed=1),
        "method": fastopt.scipy.Adam,
        "classes": list(fastopt.RULES.values()),
        "schedules": [
            schedules.Step(0.1, 2),
            schedules.MultiStep(0.1, [1, 3]),
            schedules.Exponential(0.1, 0.9),
            schedules.Polynomial(0.1, 9, 2),
            schedules.Linear(0.1, 9),
            schedules.InverseTime(0.1),
            schedules.WarmRestarts(0.1, 3),
            schedules.Cyclic(0.01, 0.1, 3),
            schedules.OneCycle(0.1, 9),
            schedules.Warmup(halving_rate, 2),
        ],
        "space": {"a": tune.uniform(0, 1), "b": tune.loguniform(1, 9), "c": tune.randint(1, 5)}
        | {"d": tune.choice([1, 2]), "e": tune.fixed([3, 4])},
        "strategies": [tune.Truncation(), tune.Tournament(), tune.TTest(), tune.Perturb()],
    }


def use_small_objects(objects):
    opt = fastopt.SGD(objects["group"])
    opt.step([objects["rows"]])
    found = objects["method"](lambda x: x @ x, [1.0], jac=lambda x: 2 * x, maxiter=5)
    search = tune.random_search(lambda config: config["a"], objects["space"], trials=3, mode="max")
    return {
        "w": opt.params[0],
        "test": objects["split"].test,
        "x": found.x,
        "classes": [fastopt.RULES[item.__name__.lower()] is item for item in objects["classes"]],
        "rates": [item(4) for item in objects["schedules"]],
        "config": list(search.best_config.values()),
        "strategies": [type(item).__name__ for item in objects["strategies"]],
    }


add_pickle_samples("objects", create_small_objects, use_small_objects)


def squared_error(w, batch):
    loss, output_grad = fastopt.losses.mean_squared_error(batch @ w, batch[:, 0])
    return loss, batch.T @ output_grad


def create_fitted_run():
    opt = fastopt.Adam(np.zeros(3), 0.05)
    return {"opt": opt, "history": fastopt.fit(squared_error, opt, X, epochs=3, validation=0.2)}


def resume_fit(run):
    history, values = run["history"], {"best": run["history"].best_epoch, "end": run["history"].stopped_by}
    fastopt.fit(squared_error, run["opt"], X, epochs=2, validation=0.2, history=history)
    return values | {"w": run["opt"].params, "loss": history["loss"], "val_loss": history["val_loss"]}


SAMPLES["history.pkl"] = create_fitted_run, dump_pickle, load_pickle, resume_fit


def create_estimator(name, **options):
    model = getattr(fastopt.sklearn, name)(
        hidden_layer_sizes=(4,), random_state=0, learning_rate_init=0.01, **options
    )
    model.partial_fit(X, X[:, 0] > 0, **({"classes": [False, True]} if name == "MLPClassifier" else {}))
    return model


def resume_estimator(model):
    values = {"before": model.predict(X)}
    for _ in range(3):
        model.partial_fit(X, X[:, 0] > 0)
    return values | {"w": model.coefs_[0], "losses": model.loss_curve_, "steps": model.optimizer_.step_count}


for name, create in {
    "classifier": partial(create_estimator, "MLPClassifier"),
    "adadelta_classifier": partial(create_estimator, "MLPClassifier", solver="adadelta"),
    "regressor": partial(create_estimator, "MLPRegressor", solver="nadam", solver_options={"ema_decay": 0.5}),
    "sgd_regressor": partial(create_estimator, "MLPRegressor", solver="sgd", learning_rate="invscaling"),
}.items():
    add_pickle_samples(name, create, resume_estimator)


def create_torch_optimizer(name, values=([0.5, -1.0, 2.0], [1.0] * 70), **options):
    import torch

    wide, narrow = (torch.tensor(item, requires_grad=True) for item in values)
    groups = [{"params": [wide]}, {"params": [narrow], "state_dtype": "bfloat16", "lr": 0.01}]
    return getattr(fastopt.torch, name)(groups, **options)


def resume_torch(opt):
    params = [param for group in opt.param_groups for param in group["params"]]
    for _ in range(3):
        for param in params:
            param.grad = param.detach() ** 2 - 0.5
        opt.step()
    tensors = {"wide": params[0], "narrow": params[1], "average": opt.ema_params[0]}
    return {name: item.detach().numpy() for name, item in tensors.items()} | {"steps": opt.step_count}


def train_torch_optimizer(name):
    opt = create_torch_optimizer(name, lr=schedules.Cosine(0.1, 9), ema_decay=0.5, clip_norm=2.0)
    resume_torch(opt)
    return opt


def store_torch(opt, path):
    import torch

    torch.save([[group["params"][0].tolist() for group in opt.param_groups], opt.state_dict()], path)


def load_torch(name, path):
    import torch

    values, saved = torch.load(path, weights_only=True)
    opt = create_torch_optimizer(name, values)
    opt.load_state_dict(saved)
    return opt


for name in ("AdamW", "NAdam", "Momentum", "AMSBound"):
    create = partial(train_torch_optimizer, name)
    SAMPLES[f"torch_{name}.pt"] = create, store_torch, partial(load_torch, name), resume_torch
    SAMPLES[f"torch_{name}.pkl"] = create, dump_pickle, load_pickle, resume_torch

SPACE = {"lr": tune.loguniform(0.01, 0.3), "decay": [0.0, 0.01, 0.1], "size": 3}


def init(config, rng):
    flat = rng.normal(size=2 * config["size"])
    layers = [flat[:3], flat[3:]]
    return {"flat": flat, "layers": layers, "opt": fastopt.AdamW(layers, ema_decay=0.5)}


def train(state, config, rng):
    state["opt"].lr, state["opt"].weight_decay = config["lr"], config["decay"]
    state["opt"].step([2 * layer for layer in state["layers"]])
    return state, state["flat"] @ state["flat"]


def objective(config):
    return train(init(config, np.random.default_rng(0)), config, None)[1]


def run_pbt(directory=None, rounds=3):
    return tune.pbt(init, train, SPACE, population=4, rounds=rounds, mode="min", directory=directory)


def run_random(directory=None, trials=3):
    return tune.random_search(objective, SPACE, trials=trials, mode="min", directory=directory)


def run_grid(directory=None):
    return tune.grid_search(objective, SPACE | {"lr": [0.1, 0.2]}, mode="min", directory=directory)


def summarize_result(result):
    values = {
        "best": [result.best_score, *result.best_config.values()],
        "scores": [record.score for record in result.history],
        "rates": [record.config["lr"] for record in result.history],
        "lineage": [record.trial for record in result.lineage],
        "columns": result.to_dataframe()["config.decay"].tolist(),
    }
    if result.best_state:
        state, score = train(result.best_state, result.best_config, None)
        values |= {"next score": score, "steps": state["opt"].step_count}
        values["replayed"] = tune.replay(init, train, result)["flat"]
    return values


def resume_directory(run, extension_arguments, directory):
    """The finished run opens as it was. Extending it keeps its trials, whatever is drawn for the new ones."""
    values = summarize_result(run(directory))
    scores = [record.score for record in run(directory, *extension_arguments).history]
    return values | {"kept": scores[: len(values["scores"])], "trials": len(scores)}


def store_directory(run, path):
    run(path)


for name, run, extension_arguments in [
    ("pbt", run_pbt, [5]),
    ("random", run_random, [5]),
    ("grid", run_grid, []),
]:
    SAMPLES[f"{name}_directory"] = (
        lambda run=run: run,
        store_directory,
        Path,
        partial(resume_directory, run, extension_arguments),
    )
    add_pickle_samples(f"{name}_result", run, summarize_result)
del SAMPLES["pbt_result.joblib"]  # joblib detaches the layers from their flat vector


LATER_RULES = {
    "rprop": {},
    "asgd": {"t0": 1},
    "adafactor": {},
    "lamb": {},
    "lars": {},
    "prodigy": {"d0": 0.01},
    "muon": {},
    "soap": {"precondition_frequency": 2},
    "schedulefreesgd": {"lr": 0.1},
    "schedulefreeadamw": {"warmup_steps": 2},
}


@dataclass
class Network:
    """Holds its optimizer, which holds it. Its layers are views of one vector."""

    layer: Layer
    opt: object = None


def create_network(name, **settings):
    flat = np.sin(np.arange(1.0, 16))
    model = Network(Layer(flat[:12].reshape(3, 4), flat[12:]))
    model.flat, model.opt = flat, fastopt.RULES[name](model, **settings)
    return model


def resume_network(model):
    for _ in range(3):
        model.opt.step({"layer": Layer(np.cos(5 * model.layer.w), model.flat[12:] ** 2 - 0.5)})
    return {"flat": model.flat, "steps": model.opt.step_count, **model.opt.state.layer.b}


def create_trained_network(name):
    model = create_network(name, **LATER_RULES[name])
    resume_network(model)
    return model


def load_into(build, path):
    model = build()
    model.opt.load(path)
    return model


def save_model(model, path):
    model.opt.save(path)


for name in LATER_RULES:
    create, load = partial(create_trained_network, name), partial(load_into, partial(create_network, name))
    SAMPLES[f"{name}.npz"] = create, save_model, load, resume_network
    SAMPLES[f"{name}.pkl"] = create, dump_pickle, load_pickle, resume_network


class Narrow:
    """Has each low-precision format, a complex parameter, and options that are arrays."""

    def __init__(self, lr=halving_rate, **options):
        import ml_dtypes

        values = np.sin(np.arange(600.0)).reshape(2, 300)
        self.weights = [
            values.astype(ml_dtypes.bfloat16),
            values.T.astype(np.float16),
            values[0, :9] * (1 + 2j),
        ]
        self.bounded = np.zeros(3)
        self.opt = fastopt.AdamW([self.weights, Group([self.bounded], **options)], lr, state_dtype="int8")

    def train(self):
        opened = {
            f"opened {name} {index}": np.array(item[name]).real
            for index, item in enumerate(self.opt.state[0])
            for name in item
        }
        for _ in range(2):
            self.opt.step([[weight * weight for weight in self.weights], [[1.0, 1.0, -1.0]]])
        bfloat16, float16, numbers = self.weights
        values = {"bfloat16": bfloat16.astype(np.float32), "float16": float16.astype(np.float32)}
        return opened | values | {"complex": numbers.view(float), "bounded": self.bounded}


def create_trained_narrow():
    model = Narrow(bounds=(np.array([-0.17, -1.0, -1.0]), None), lr_scale=np.array([1.0, 0.5, 2.0]))
    model.train()
    return model


def store_narrow_dict(model, path):
    dump_pickle(([*model.weights, model.bounded], model.opt.state_dict()), path)


def load_narrow_dict(path):
    model, (values, saved) = Narrow(0.5), load_pickle(path)
    for weight, value in zip([*model.weights, model.bounded], values, strict=True):
        weight[...] = value
    model.opt.load_state_dict(saved)
    return model


SAMPLES["narrow.npz"] = create_trained_narrow, save_model, partial(load_into, Narrow), Narrow.train
SAMPLES["narrow.dict"] = create_trained_narrow, store_narrow_dict, load_narrow_dict, Narrow.train
SAMPLES["narrow.pkl"] = create_trained_narrow, dump_pickle, load_pickle, Narrow.train


class Linear:
    """Gives its optimizer its attributes, and keeps the EMA."""

    def __init__(self, shared=False):
        self.w = fastopt.to_shared(np.ones(3)) if shared else np.ones(3)
        self.opt = fastopt.Adam(fastopt.Attributes(self, "w"), 0.1, ema_decay=0.5)
        if shared:
            self.opt.share_memory()
        self.average = self.opt.ema_params["w"]

    def train(self):
        self.opt.step({"w": self.w - X[0]})
        return {"w": self.w, "average": self.average}


SAMPLES["attributes.pkl"] = Linear, dump_with_views, load_pickle, Linear.train
SAMPLES["shared.pkl"] = partial(Linear, shared=True), dump_with_views, load_pickle, Linear.train


class Aliased:
    """Holds views that its optimizer does not, and keeps arrays from `ema_params` and `state`."""

    def __init__(self):
        self.table = np.sin(np.arange(24.0)).reshape(6, 4)
        self.encoder = np.cos(np.arange(6.0)).reshape(2, 3)
        self.decoder, self.first_row = self.encoder.T, self.table[0]
        self.opt = fastopt.Adam({"encoder": self.encoder, "column": self.table[:, 1]}, 0.1, ema_decay=0.5)
        self.ema, self.exp_avg = self.opt.ema_params, self.opt.state["encoder"]["exp_avg"]
        self.train()

    def train(self):
        self.opt.step({"encoder": self.decoder.T - 0.5, "column": self.table[:, 1] + self.first_row[1]})
        return {"table": self.table, "decoder": self.decoder, "exp_avg": self.exp_avg, **self.ema}


class AttributeModel:
    """Holds its weights as attributes only, so joblib stores each of them once."""

    def __init__(self):
        self.w, self.b = np.ones((2, 3)), np.zeros(3, np.float32)
        self.opt = fastopt.AdamW(fastopt.Attributes(self, "w", "b"), 0.1, ema_decay=0.5)
        self.train()

    def train(self):
        self.opt.step({"w": self.w - X[0], "b": self.b - 1})
        return {"w": self.w, "b": self.b, "ema": self.opt.ema_params["w"]}


def rebind_and_train(model):
    model.opt.rebind([model.w.ravel()])
    return model.train()


SAMPLES["aliased.pkl"] = Aliased, dump_with_views, load_pickle, Aliased.train
SAMPLES["raveled.joblib"] = Raveled, joblib.dump, joblib.load, rebind_and_train
add_pickle_samples("attribute_model", AttributeModel, AttributeModel.train)


def create_newer_objects():
    product = fastopt.ProductGrad(X[:2], X[2:4])
    return {
        "product": product,
        "sum": product + product.T,
        "space": {"n": tune.lograndint(1, 9), "nested": {"x": tune.uniform(0, 1)}},
        "objects": [tune.MultiFrequency, tune.PB2, tune.Race, tune.Trial, tune.DirectoryError("message")],
    }


def use_newer_objects(objects):
    search = tune.random_search(lambda config: config["n"], objects["space"], trials=3, mode="max")
    return {
        "product": np.asarray(objects["product"]),
        "sum": np.asarray(objects["sum"]),
        "score": search.best_score,
        "names": [getattr(item, "__name__", type(item).__name__) for item in objects["objects"]],
    }


add_pickle_samples("newer_objects", create_newer_objects, use_newer_objects)


def create_quantized_torch_optimizer(name, values=None, **options):
    import torch

    values = values or [np.sin(np.arange(600.0)).reshape(2, 300).tolist(), [1.0] * 70]
    params = [torch.tensor(value, requires_grad=True) for value in values]
    return getattr(fastopt.torch, name)([{"params": [param]} for param in params], **options)


def train_quantized_torch_optimizer(name):
    lr = schedules.Warmup(schedules.Cosine(0.1, 9), 2)
    opt = create_quantized_torch_optimizer(name, lr=lr, state_dtype="int8", ema_decay=0.5)
    resume_torch(opt)
    return opt


def load_quantized_torch_optimizer(name, path):
    import torch

    values, saved = torch.load(path, weights_only=True)
    opt = create_quantized_torch_optimizer(name, values)
    opt.load_state_dict(saved)
    return opt


for name in ("AdamW", "NAdam", "Muon", "ASGD"):
    create, load = (
        partial(train_quantized_torch_optimizer, name),
        partial(load_quantized_torch_optimizer, name),
    )
    SAMPLES[f"torch_int8_{name}.pt"] = create, store_torch, load, resume_torch
    SAMPLES[f"torch_int8_{name}.pkl"] = create, dump_pickle, load_pickle, resume_torch


def create_fused_model():
    import torch

    model = torch.nn.Linear(1024, 512)
    for param in model.parameters():
        torch.nn.init.constant_(param, 0.01)
    opt = fastopt.torch.SGD(model.parameters(), lr=0.1)
    fastopt.torch.fuse_linear(model, opt)
    train_fused_model((model, opt))
    return model, opt


def train_fused_model(model_and_optimizer):
    import torch

    model, opt = model_and_optimizer
    opt.zero_grad()
    model(torch.ones(2, 1024)).sum().backward()
    opt.step()
    return {"weight": model.weight[0, :4].detach().numpy(), "bias": model.bias[:4].detach().numpy()}


SAMPLES["torch_fused.pkl"] = create_fused_model, dump_pickle, load_pickle, train_fused_model


def run_halving(directory=None):
    return tune.halving(init, train, SPACE, trials=6, rounds=3, mode="min", directory=directory)


SAMPLES["halving_directory"] = (
    lambda: run_halving,
    store_directory,
    Path,
    partial(resume_directory, run_halving, []),
)
SAMPLES["halving_result.pkl"] = run_halving, dump_pickle, load_pickle, summarize_result


def create_mlp():
    model = fastopt.nn.MLP([3, 4, 2], "tanh", dropout=0.25, dtype=np.float64)
    run = model, fastopt.Adam(model.params, 0.05)
    resume_mlp(run)
    return run


def resume_mlp(run):
    model, opt = run
    fastopt.fit(model, opt, (X, X[:, 0] > 0), epochs=2, batch_size=8)
    return {"output": model.predict(X), "steps": model.dropout_step}


SAMPLES["mlp.pkl"] = create_mlp, dump_pickle, load_pickle, resume_mlp


def write_samples(release, pattern=""):
    selected_samples = {name: sample for name, sample in SAMPLES.items() if re.search(pattern, name)}
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory, expected = Path(temporary_directory, "samples"), {}
        directory.mkdir()
        for name, (create, store, _, _) in selected_samples.items():
            store(create(), directory / name)
        opened = shutil.copytree(directory, Path(temporary_directory, "opened"))
        for name, (_, _, load, resume) in selected_samples.items():
            expected[name] = resume(load(opened / name))
        (directory / "expected").write_bytes(pickle.dumps(expected, 5))
        shutil.make_archive(str(Path(__file__).with_name(release)), "zip", directory)


if __name__ == "__main__":
    import stored_samples  # so that the pickles name this module

    stored_samples.write_samples(*sys.argv[1:])
