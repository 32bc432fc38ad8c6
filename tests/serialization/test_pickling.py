"""A copied optimizer trains the arrays that the copied model uses, or raises on its first step."""

import copy
import dataclasses
import gc
import io
import pickle
import weakref
from collections import UserDict, namedtuple
from types import SimpleNamespace

import cloudpickle
import joblib
import ml_dtypes
import numpy as np
import pytest

import fastopt
from fastopt import Attributes, Group

MARKER = np.float64(1234567.891011)


def copy_with_joblib(model):
    file = io.BytesIO()
    joblib.dump(model, file)
    return joblib.load(io.BytesIO(file.getvalue()))


def copy_with_pickle(model, protocol=5):
    return pickle.loads(pickle.dumps(model, protocol))


def parametrize_copiers(copiers):
    return pytest.mark.parametrize("copier", copiers.values(), ids=copiers)


STANDARD_COPIERS = {
    "deepcopy": copy.deepcopy,
    "pickle2": lambda model: copy_with_pickle(model, 2),
    "pickle5": copy_with_pickle,
    "cloudpickle": lambda model: pickle.loads(cloudpickle.dumps(model)),
}
VIEW_COPIERS = {"clone": fastopt.clone, "dumps": lambda model: fastopt.loads(fastopt.dumps(model))}
all_copiers = parametrize_copiers(STANDARD_COPIERS | VIEW_COPIERS)
view_copiers = parametrize_copiers(VIEW_COPIERS)
all_serializers = pytest.mark.parametrize("dumps", [pickle.dumps, cloudpickle.dumps, fastopt.dumps])


def step_with_ones(opt):
    opt.step([np.ones(param.shape) for param in opt.params])


def create_namespace(attributes, reverse):
    return SimpleNamespace(**dict(reversed(attributes.items()) if reverse else attributes))


@all_copiers
@pytest.mark.parametrize("optimizer_first", [False, True])
def test_copy_trains_arrays_in_copied_containers(copier, optimizer_first):
    weights, biases = [np.zeros((2, 2))], {"b": np.zeros(2)}
    attributes = {"weights": weights, "biases": biases, "opt": fastopt.Adam([Group(weights), biases], 1.0)}
    copied = copier(create_namespace(attributes, optimizer_first))
    copied.opt.step([[np.ones((2, 2))], {"b": np.ones(2)}])
    np.testing.assert_allclose([*copied.weights[0], copied.biases["b"]], -1)
    assert not weights[0].any()
    assert not biases["b"].any()


@all_copiers
@pytest.mark.parametrize("optimizer_first", [False, True])
def test_copy_trains_arrays_that_are_attributes(copier, optimizer_first):
    w, b = np.zeros((2, 2)), np.zeros(2)
    copied = copier(create_namespace({"w": w, "b": b, "opt": fastopt.SGD([w, b], 1.0)}, optimizer_first))
    step_with_ones(copied.opt)
    assert (copied.w == -1).all()
    assert (copied.b == -1).all()
    assert not w.any()


COVERING_VIEWS = {
    "transpose": lambda base: base.T,
    "ravel": lambda base: base.ravel("K"),
    "list": lambda base: [base[:1], base[1:, ::-1]],
    "nested": lambda base: {"a": Group([base[0]]), "b": (Group(base[1]), [base[2]])},
    "generator": lambda base: (row for row in base),
}


@all_copiers
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("views", COVERING_VIEWS)
def test_params_that_cover_their_base_stay_attached(copier, order, views):
    base = np.ones((3, 4), order=order)
    copied = copier(copier(SimpleNamespace(base=base, opt=fastopt.SGD(COVERING_VIEWS[views](base), 0.25))))
    copied.opt.step(copied.opt.params)
    assert (copied.base == 0.75).all()
    assert (base == 1).all()


@all_copiers
def test_original_and_copy_are_freed_by_reference_counting(copier, tmp_path):
    model = SimpleNamespace(params={"w": np.ones(3)}, batch=np.ones(3))
    model.opt = fastopt.Adam(model.params, ema_decay=0.9)
    gc.disable()
    try:
        model.opt.save(tmp_path / "run.npz")
        copied = copier(model)
        references = list(map(weakref.ref, [model.opt, model.params["w"], model.batch, copied.params["w"]]))
        del model, copied
        assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()


@parametrize_copiers(STANDARD_COPIERS)
@pytest.mark.parametrize("views", COVERING_VIEWS)
def test_covering_params_of_a_clone_stay_attached(copier, views):
    base = np.ones((3, 4))
    model = SimpleNamespace(base=base, opt=fastopt.SGD(COVERING_VIEWS[views](base), 0.25))
    copied = copier(fastopt.clone(model))
    copied.opt.step(copied.opt.params)
    assert (copied.base == 0.75).all()


@all_copiers
@pytest.mark.parametrize("container", [list, iter, lambda views: [Group(view) for view in views]])
@pytest.mark.parametrize("dtype", [np.float64, np.complex64, ml_dtypes.bfloat16])
def test_covering_params_stay_attributes_and_views_over_two_copies(copier, container, dtype):
    flat = np.ones(600, dtype)
    model = SimpleNamespace(flat=flat, a=flat[:300], b=flat[300:])
    model.opt = fastopt.SGD(container([model.a, model.b]), 0.25)
    copied = copier(copier(model))
    step_with_ones(copied.opt)
    assert (np.concatenate([copied.a, copied.b, copied.flat]) == 0.75).all()


@all_copiers
def test_optimizer_copied_alone_steps(copier):
    copied = copier(fastopt.SGD(list(np.ones((5, 4))), 1.0))
    copied.step(copied.params)
    assert not np.any(copied.params)


def test_shallow_copy_trains_the_same_arrays():
    base = np.ones(4)
    step_with_ones(copy.copy(fastopt.SGD([base[:2], base[2:]], 0.25)))
    assert (base == 0.75).all()


def create_flat_model(trained, holds_flat=True):
    flat = np.arange(10.0)
    layers = [flat[:6].reshape(2, 3), flat[:5:-1]]
    model = SimpleNamespace(layers=layers, tied=layers[0].T, **({"flat": flat} if holds_flat else {}))
    model.opt = fastopt.SGD({"layers": layers, "view": [flat[:]], "flat": [flat]}[trained], 1.0)
    return model


@view_copiers
@pytest.mark.parametrize("trained", ["layers", "flat", "view"])
@pytest.mark.parametrize("holds_flat", [False, True])
def test_clone_preserves_all_views_of_one_vector(copier, trained, holds_flat):
    model = create_flat_model(trained, holds_flat)
    copied = copier(copier(model))
    step_with_ones(copied.opt)
    for name in vars(model).keys() - {"opt", "layers"}:
        np.testing.assert_array_equal(getattr(copied, name), getattr(model, name) - 1)
    for copied_layer, layer in zip(copied.layers, model.layers, strict=True):
        np.testing.assert_array_equal(copied_layer, layer - 1)
    assert model.layers[0][0, 0] == 0


@parametrize_copiers(STANDARD_COPIERS)
@pytest.mark.parametrize("is_frozen", [False, True])
def test_standard_copy_separates_other_views_regardless_of_gc_freeze(copier, is_frozen):
    model = create_flat_model("layers")
    if is_frozen:
        gc.freeze()
    try:
        copied = copier(model)
    finally:
        gc.unfreeze()
    step_with_ones(copied.opt)
    np.testing.assert_array_equal(copied.flat, model.flat - 1)
    np.testing.assert_array_equal(copied.tied, model.tied)


@view_copiers
@pytest.mark.parametrize("seed", range(20))
def test_clone_preserves_values_and_aliasing_of_random_views(copier, seed):
    rng = np.random.default_rng(seed)
    table = rng.normal(size=(6, 8))
    views = [
        table[rng.integers(6) :: rng.choice([-2, -1, 1, 3]), rng.integers(8) :: rng.choice([-1, 1, 4])]
        for _ in range(3)
    ]
    copied_views = copier(views)
    for view, copied_view in zip(views, copied_views, strict=True):
        view += 1
        copied_view += 1
    np.testing.assert_equal(copied_views, views)


@view_copiers
@pytest.mark.parametrize("optimizer_first", [False, True])
def test_clone_preserves_views_with_a_hidden_common_base(copier, optimizer_first):
    model = SimpleNamespace(w=np.arange(6.0).reshape(2, 3))
    attributes = {"model": model, "opt": fastopt.SGD([model.w.ravel()], 1.0)}
    copied = copier(create_namespace(attributes, optimizer_first))
    step_with_ones(copied.opt)
    np.testing.assert_array_equal(copied.model.w, model.w - 1)


@view_copiers
def test_clone_keeps_two_optimizers_on_one_vector(copier):
    flat = np.zeros(5, np.complex64)
    copied_flat, first, second = copier([flat, fastopt.SGD([flat[:2]], 1.0), fastopt.SGD([flat[2:]], 2.0)])
    step_with_ones(first)
    step_with_ones(second)
    assert copied_flat.tolist() == [-1, -1, -2, -2, -2]


@all_copiers
@pytest.mark.parametrize("head_first", [False, True])
def test_two_optimizers_share_a_param_that_is_attached_to_its_base(copier, head_first):
    flat = np.zeros(3)
    body, head = flat[:2], flat[2:]
    optimizers = {"full": fastopt.SGD([body, head], 1.0), "head": fastopt.SGD([head], 2.0)}
    copied = copier(create_namespace(optimizers | {"flat": flat}, head_first))
    step_with_ones(copied.full)
    if (
        head_first and copier in STANDARD_COPIERS.values()
    ):  # `head` became a view after its optimizer had loaded.
        with pytest.raises(ValueError, match="rebind"):
            step_with_ones(copied.head)
        copied.head.rebind(copied.head.params)
    step_with_ones(copied.head)
    assert copied.flat.tolist() == [-1, -1, -3]


@view_copiers
def test_clone_preserves_views_in_an_object_array(copier):
    flat, layers = np.zeros(3), np.empty(2, object)
    layers[:] = flat[:1], flat[1:]
    layers, opt = copier((layers, fastopt.SGD([flat], 1.0)))
    step_with_ones(opt)
    assert np.concatenate(layers).tolist() == [-1, -1, -1]


@view_copiers
def test_clone_preserves_read_only_views_and_memory_maps(copier, tmp_path):
    table = np.memmap(tmp_path / "table", float, "w+", shape=3)
    copied, row, broadcast = copier([table, table[1:], np.broadcast_to(table, (2, 3))])
    copied[:] = 1, 2, 3
    assert (row.tolist(), broadcast.tolist()) == ([2, 3], [[1, 2, 3]] * 2)
    assert not broadcast.flags.writeable
    assert not table.any()


@view_copiers
def test_clone_keeps_ema_and_state_arrays_live(copier):
    opt = fastopt.Momentum([np.zeros(2)], 1.0, ema_decay=0.5)
    model = SimpleNamespace(ema=opt.ema_params, velocity=opt.state[0]["momentum_buffer"], opt=opt)
    copied = copier(copier(model))
    step_with_ones(copied.opt)
    assert (copied.ema[0].tolist(), copied.velocity.tolist()) == ([-0.5, -0.5], [1, 1])
    copied.opt.step([None])
    assert copied.ema[0].tolist() == [-0.75, -0.75]
    assert not model.ema[0].any()


def test_clone_accepts_lambdas_and_local_classes():
    class Model:
        opt = None

    model = Model()
    model.opt = fastopt.SGD([np.zeros(2)], lambda step: 0.5)
    copied = fastopt.clone(model)
    step_with_ones(copied.opt)
    assert type(copied) is Model
    assert (copied.opt.params[0][0], model.opt.params[0][0]) == (-0.5, 0)


@pytest.mark.peers
@pytest.mark.parametrize("parametrization", ["spectral_norm", "weight_norm", "orthogonal"])
def test_clone_of_a_parametrized_torch_module_trains_like_the_original(parametrization):
    import torch

    layer = getattr(torch.nn.utils.parametrizations, parametrization)(torch.nn.Linear(3, 2))
    pairs = [(layer, fastopt.torch.Adam(layer.parameters(), 0.1))]
    pairs.append(fastopt.clone(fastopt.clone(pairs[0])))
    for module, opt in pairs:
        module(torch.ones(3)).square().sum().backward()
        opt.step()
    copied = pairs[1][0]
    torch.testing.assert_close(copied.state_dict(), layer.state_dict(), rtol=0, atol=0)
    expected = layer.eval().weight.detach()
    torch.nn.utils.parametrize.remove_parametrizations(copied.eval(), "weight")
    assert type(copied) is torch.nn.Linear
    assert torch.equal(copied.weight, expected)
    assert torch.equal(layer.weight, expected)


class Layer:
    def __init__(self, w):
        self.w = w


class TiedLayer(Layer):
    def __setstate__(self, state):
        self.w, self.tied = state["w"], state["w"].T


@all_copiers
def test_view_that_setstate_takes_of_a_reshaped_param_stays_live(copier):
    layer = TiedLayer(np.zeros(6).reshape(2, 3))
    layer, opt = copier(copier((layer, fastopt.SGD([layer.w], 1.0))))
    step_with_ones(opt)
    assert (layer.tied == -1).all()


@all_copiers
def test_copy_preserves_the_values_of_a_param_with_permuted_axes(copier):
    base = np.arange(24.0).reshape(2, 3, 4).copy()
    copied_base, opt = copier((base, fastopt.SGD([base.transpose(1, 0, 2)], 1.0)))
    step_with_ones(opt)
    np.testing.assert_array_equal(copied_base, base - 1)
    np.testing.assert_array_equal(opt.params[0], base.transpose(1, 0, 2) - 1)


def create_layer_with_cache():
    layer = Layer(np.zeros(3))
    layer.cached_input = np.full(1000, MARKER)
    return layer


@all_serializers
@pytest.mark.parametrize("index", [np.s_[0], np.s_[:, 0], np.s_[0, :5]], ids=["row", "column", "slice"])
def test_pickle_of_a_partial_view_has_no_other_values(dumps, index):
    table = np.full((100, 100), MARKER)
    table[index] = 0
    data = dumps(fastopt.Adam(table[index]))
    assert MARKER.tobytes() not in data
    assert len(data) < 4500


@pytest.mark.parametrize("second_index", [np.s_[:, 1], np.s_[0]], ids=["interleaved", "overlapping"])
def test_dumps_omits_the_values_between_views(second_index):
    table = np.full((10, 10), MARKER)
    table[:, 0] = table[second_index] = 0
    assert MARKER.tobytes() not in fastopt.dumps([table[:, 0], table[second_index]])


@all_serializers
def test_pickle_of_attributes_omits_the_rest_of_the_layer(dumps):
    data = dumps(fastopt.SGD([Attributes(create_layer_with_cache(), "w")], 1.0))
    assert MARKER.tobytes() not in data
    copied = pickle.loads(data)
    copied.step([{"w": np.ones(3)}])
    assert copied.params[0]["w"].tolist() == [-1, -1, -1]


@all_copiers
@pytest.mark.parametrize("optimizer_first", [False, True])
@pytest.mark.parametrize("get_params", [lambda layer: Attributes(layer, "w"), vars])
def test_copy_trains_the_attributes_of_a_copied_layer(copier, optimizer_first, get_params):
    layer = Layer(np.zeros(2))
    attributes = {"layer": layer, "opt": fastopt.SGD([get_params(layer)], 1.0)}
    copied = copier(create_namespace(attributes, optimizer_first))
    copied.opt.step([{"w": np.ones(2)}])
    assert (copied.layer.w.tolist(), layer.w.tolist()) == ([-1, -1], [0, 0])
    if copier in VIEW_COPIERS.values() or (copier is copy.deepcopy and get_params is not vars):
        copied.layer.w = np.zeros(2)
        copied.opt.step([{"w": np.ones(2)}])
        assert copied.layer.w.tolist() == [-1, -1]


@all_serializers
def test_pickling_retains_no_unrelated_array(dumps, no_collection):
    batch = {"x": np.ones(3)}
    reference = weakref.ref(batch["x"])
    dumps(fastopt.Adam(np.zeros(3)))
    del batch
    assert reference() is None


@parametrize_copiers(STANDARD_COPIERS | VIEW_COPIERS | {"joblib": copy_with_joblib})
@pytest.mark.parametrize("trained", ["layers", "view"])
def test_copying_retains_no_array_of_the_model(copier, trained):
    model = create_flat_model(trained)
    copied = copier(model)
    references = [weakref.ref(array) for array in (model.flat, copied.flat, copied.layers[0])]
    del model, copied
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


@pytest.mark.parametrize("optimizer_first", [False, True])
def test_joblib_copy_steps_only_after_rebind(optimizer_first):
    weights = [np.zeros(2)]
    attributes = {"weights": weights, "w": weights[0], "opt": fastopt.Momentum(weights, 1.0, momentum=0.5)}
    step_with_ones(attributes["opt"])
    copied = copy_with_joblib(create_namespace(attributes, optimizer_first))
    for use in (lambda: step_with_ones(copied.opt), lambda: copied.opt.load("any"), copied.opt.share_memory):
        with pytest.raises(RuntimeError, match=r"joblib.*opt\.rebind"):
            use()
    copied.opt.rebind([copied.w])
    step_with_ones(copied.opt)
    assert (copied.w.tolist(), weights[0].tolist()) == ([-2.5, -2.5], [-1, -1])


@all_copiers
def test_copy_of_a_joblib_copy_still_needs_rebind(copier):
    w = np.zeros(2)
    copied = copier(copy_with_joblib(SimpleNamespace(w=w, opt=fastopt.SGD(w))))
    with pytest.raises(RuntimeError, match="rebind"):
        copied.opt.step(np.ones(2))


def test_joblib_stores_the_arrays_of_a_shared_list_once():
    weights, file = [np.zeros(10_000)], io.BytesIO()
    joblib.dump((weights, fastopt.SGD(weights, 1.0)), file)
    assert file.tell() < 90_000


def test_joblib_loads_a_model_as_a_read_only_memory_map(tmp_path):
    model = create_flat_model("layers")
    joblib.dump(model, tmp_path / "model")
    np.testing.assert_equal(joblib.load(tmp_path / "model", mmap_mode="r").layers, model.layers)


@dataclasses.dataclass
class DataclassModel:
    w: np.ndarray
    name: str = "model"
    opt: object = None


@dataclasses.dataclass(slots=True)
class SlottedModel:
    w: np.ndarray
    opt: object = None


class MappingModel(UserDict):
    w = property(lambda self: self["w"], lambda self, value: self.__setitem__("w", value))


class LayerWithSetstate(Layer):
    def __setstate__(self, state):
        self.__dict__ = dict(state)


CYCLIC_MODELS = {
    "dataclass": (DataclassModel, lambda model: model),
    "slots": (SlottedModel, lambda model: model),
    "namespace": (lambda w: SimpleNamespace(w=w), lambda model: model),
    "attributes": (Layer, lambda model: Attributes(model, "w")),
    "slot attributes": (SlottedModel, lambda model: Attributes(model, "w")),
    "vars": (Layer, vars),
    "replaced vars": (LayerWithSetstate, vars),
    "mapping": (lambda w: MappingModel(w=w), lambda model: model),
    "group": (DataclassModel, Group),
}


@parametrize_copiers(STANDARD_COPIERS | VIEW_COPIERS | {"joblib": copy_with_joblib})
@pytest.mark.parametrize("kind", CYCLIC_MODELS)
@pytest.mark.parametrize("root", ["model", "optimizer", "group"])
@pytest.mark.slow
def test_copy_tracks_a_model_that_holds_its_optimizer(copier, kind, root):
    create_model, get_params = CYCLIC_MODELS[kind]
    model = create_model(np.zeros(2))
    model.opt = fastopt.Momentum(get_params(model), 1.0, momentum=0.5)
    model.opt.step({"w": np.ones(2)})
    _, copied = copier([{"model": model, "optimizer": model.opt, "group": model.opt.groups[0]}[root], model])
    if copier is copy_with_joblib:
        copied.opt.rebind(Attributes(copied, "w") if get_params is vars else get_params(copied))
    copied.opt.step({"w": np.ones(2)})
    assert copied.w.tolist() == [-2.5, -2.5]
    if get_params is vars and copier in STANDARD_COPIERS.values():
        return  # These give the object a new `vars`, whose owner the optimizer does not know.
    copied.w = np.zeros(2)
    copied.opt.step({"w": np.ones(2)})
    assert (copied.w.tolist(), model.w.tolist()) == ([-1.75, -1.75], [-1, -1])


Pair = namedtuple("Pair", "w b")


@all_copiers
@pytest.mark.parametrize(
    "get_params", [lambda layers: layers, dict.values, lambda layers: ([Group(layers, lr=1.0)],)]
)
def test_copy_tracks_replacements_in_copied_containers(copier, get_params):
    layers = {"layer": Pair(np.zeros(2), np.zeros(1))}
    layers, opt = copier((layers, fastopt.SGD(get_params(layers), 1.0)))
    for value in (2.0, 3.0):
        layers["layer"].w[:] = value
        opt.step(opt.params)
        assert not layers["layer"].w.any()
        layers["layer"] = Pair(np.ones(2), np.ones(1))


@pytest.mark.parametrize("copier", [lambda model: model, copy_with_pickle], ids=["original", "pickle"])
@pytest.mark.parametrize("get_params", [lambda arrays: arrays, dict.values])
def test_array_that_is_removed_and_inserted_again_is_tracked(copier, get_params):
    arrays = {"w": np.ones(2), "b": np.ones(1)}
    opt = fastopt.SGD(get_params(arrays), 1.0)
    del arrays["b"]
    arrays, opt = copier((arrays, opt))
    opt.step(opt.params)
    arrays["b"] = np.ones(1)
    opt.step(opt.params)
    assert arrays["b"] == 0


def test_copy_keeps_its_groups_through_rebind():
    params = {"w": np.ones(2), "b": Group(np.ones(1), lr=0.5)}
    params, opt = copy.deepcopy((params, fastopt.SGD(params, 0.25)))
    opt.rebind(params | {"new": Group(np.ones(1), weight_decay=0.1)})
    assert [group.lr for group in opt.groups] == [0.25, 0.5, 0.25]


@pytest.mark.parametrize("kept", ["flat", "tied", "layer"])
def test_deepcopy_does_not_relocate_an_array_that_the_memo_keeps(kept):
    model = create_flat_model("layers")
    array = {"flat": model.flat, "tied": model.tied, "layer": model.layers[0]}[kept]
    copied = copy.deepcopy(model, {id(array): array})
    assert np.shares_memory(array, model.flat)
    assert not np.shares_memory(copied.layers[1], model.flat)


@pytest.mark.parametrize("name", sorted(set(fastopt.__all__) - {"RULES"}))
def test_public_definition_is_pickled_by_its_public_name(name):
    assert pickle.dumps(getattr(fastopt, name), 0).startswith(f"cfastopt\n{name}\n".encode())


def test_pickled_optimizer_names_no_private_module():
    model = create_flat_model("layers")
    model.opt.lr, model.group = fastopt.schedules.Cosine(0.1, 9), model.opt.groups[0]
    assert b"fastopt._" not in pickle.dumps(model) + fastopt.dumps(model)
