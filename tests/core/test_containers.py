"""Dataclasses, namedtuples and other containers, and arrays that are replaced in them."""

import copy
import dataclasses
from collections import OrderedDict, UserDict, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest

import fastopt
from fastopt import Attributes, Group
from reference import compute_state_fingerprint
from rule_table import parametrize_every_rule

Layer, Swapped, LayerGrads = (
    namedtuple("Layer", "W b"),
    namedtuple("Swapped", "b W"),
    namedtuple("Slopes", "dW db"),
)


@dataclasses.dataclass
class Mutable:
    W: np.ndarray
    b: np.ndarray
    name: str = "layer"
    mask: np.ndarray = dataclasses.field(default_factory=lambda: np.arange(2))


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    b: np.ndarray
    W: np.ndarray


class Plain:
    def __init__(self, W, b):
        self.W, self.b = W, b


def create_attributes(**arrays):
    return Attributes(Plain(**arrays), "W", "b")


KINDS = [Layer, Swapped, Mutable, Frozen, SimpleNamespace, dict, create_attributes]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("gradient_kind", KINDS)
def test_fields_are_matched_by_name(kind, gradient_kind):
    W, b = np.zeros(2), np.zeros(2)
    params = kind(W=W, b=b)
    opt = fastopt.SGD(params, 1.0, ema_decay=0.5)
    opt.step(gradient_kind(W=np.full(2, 2.0), b=np.full(2, 4.0)))
    assert (W[0], b[0]) == (-2, -4)
    assert opt.params is params
    ema = opt.ema_params
    assert (ema["b"] if isinstance(ema, dict) else ema.b)[0] == -2


@pytest.mark.parametrize("grads", [([1, 1], [2, 2]), LayerGrads([1, 1], [2, 2])])
def test_tuple_without_matching_names_is_matched_by_position(grads):
    opt = fastopt.SGD(Layer(np.zeros(2), np.zeros(2)), 1.0)
    opt.step(grads)
    assert (opt.params.W[0], opt.params.b[0]) == (-1, -2)


def test_error_names_missing_field():
    opt = fastopt.SGD([Layer(np.zeros(2), np.zeros(2))])
    with pytest.raises(ValueError, match=r"grads\[0\] lacks the field 'b'"):
        opt.step([namedtuple("Half", "c W")([1, 1], [1, 1])])
    with pytest.raises(ValueError, match=r"grads\[0\]\.b has shape \(1,\)"):
        opt.step([Layer([1, 1], [1])])


def test_record_fields_other_than_float_arrays_are_ignored():
    model = SimpleNamespace(sizes=[2, 3], rate=0.5, act=np.tanh, tags={"a": 1}, counts=np.arange(2))
    model.layers = [SimpleNamespace(w=np.zeros(2), parent=model), "relu", SimpleNamespace(w=np.zeros(1))]
    model.extra = {"scale": np.zeros(()), "note": "text"}
    grads = copy.deepcopy(model)
    grads.layers[0].w += 1
    grads.layers[2].w += 2
    grads.extra["scale"] += 3
    opt = fastopt.SGD(model, 1.0)
    opt.step(grads)
    assert [model.layers[0].w[0], model.layers[2].w[0], model.extra["scale"]] == [-1, -2, -3]
    assert model.counts.tolist() == [0, 1]
    assert list(opt.state_dict()["state"]) == [
        "params.layers[0].w",
        "params.layers[2].w",
        "params.extra['scale']",
    ]


@parametrize_every_rule
def test_replaced_array_keeps_state(case, rng):
    replaced, edited = ({"w": np.ones((3, 4)), "b": np.ones(2)} for _ in range(2))
    opts = case(replaced, ema_decay=0.5), case(edited, ema_decay=0.5)
    for order in "CFC":
        grads = {"w": rng.standard_normal((3, 4)), "b": [1, 2]}
        for opt in opts:
            opt.step(grads)
        replaced["w"] = np.clip(replaced["w"], -1, 1).copy(order)
        np.clip(edited["w"], -1, 1, out=edited["w"])
    assert compute_state_fingerprint(opts[0]) == compute_state_fingerprint(opts[1])


def iter_mutable_containers():
    """Each gives what an optimizer is built on, and a function that puts another array into it."""
    for container in ({"w": None}, OrderedDict(w=None), UserDict(w=None)):
        yield container, lambda array, container=container: container.__setitem__("w", array), {"w": [1.0]}
    items, table, namespace, layer, nested = [None], {"w": None}, SimpleNamespace(), Plain(None, None), {}
    yield [Group(items)], lambda array: items.__setitem__(0, array), [[[1.0]]]
    yield table.values(), lambda array: table.update(w=array), [[1.0]]
    yield (namespace,), lambda array: setattr(namespace, "w", array), [{"w": [1.0]}]
    yield Attributes(layer, "W"), lambda array: setattr(layer, "W", array), {"W": [1.0]}
    yield nested, lambda array: nested.update(a=Layer(array, None)), {"a": ([1.0], None)}


@pytest.mark.parametrize("index", range(8))
def test_replacement_is_detected_in_every_mutable_container(index):
    params, replace_array, grads = list(iter_mutable_containers())[index]
    replace_array(first := np.zeros(1))
    opt = fastopt.Momentum(params, 1.0, 0.5)
    opt.step(grads)
    replace_array(second := np.zeros(1))
    opt.step(grads)
    replace_array(third := np.zeros(1))
    opt.step(grads)
    assert [first, second, third] == [-1, -1.5, -1.75]


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (np.zeros(3), r"params\['w'\] was replaced by float64 of shape \(3,\).*rebind"),
        (np.zeros(2, np.float32), "replaced by float32"),
        ([0.0, 0.0], r"params\['w'\] is a builtins.list"),
    ],
)
def test_incompatible_replacement_raises_until_reverted(new, message):
    params = {"w": (old := np.zeros(2)), "b": np.zeros(2)}
    opt, grads = fastopt.SGD(params, 1.0), {"w": [1, 1], "b": [1, 1]}
    params["w"] = new
    with pytest.raises((TypeError, ValueError), match=message):
        opt.step(grads)
    params["w"] = params["b"]
    with pytest.raises(ValueError, match="share memory"):
        opt.step(grads)
    params["w"] = old
    opt.step(grads)
    assert old[0] == params["b"][0] == -1


def test_clearing_params_list_does_not_stop_training():
    arrays = [w := np.zeros(1)]
    opt = fastopt.SGD(arrays, 1.0)
    arrays.clear()
    opt.step([[1.0]])
    opt.step([[1.0]])
    assert w == -2
    assert opt.params[0] is w


def test_missing_attributes_raise():
    with pytest.raises(AttributeError, match="'weights'"):
        Attributes(Plain(1, 2), "weights")
    with pytest.raises(TypeError, match="name the attributes"):
        Attributes(Plain(1, 2))


@pytest.mark.parametrize(
    ("names", "expected"), [("db dW", (-2, -1)), ("b_grad W_grad", (-2, -1)), ("dW b", (-1, -2))]
)
def test_affixed_field_names_are_matched(names, expected):
    params = namedtuple("Layer", "W b")(np.zeros(1), np.zeros(1))
    fastopt.SGD(params, 1.0).step(namedtuple("Slopes", names)([1], [2]))
    assert params == expected


def test_groups_support_equality_and_hashing():
    groups, others = (fastopt.SGD([Group(np.zeros(1)), np.zeros(1)]).groups for _ in range(2))
    assert (groups.index(groups[1]), len({*groups, *groups}), others[0] in groups) == (1, 2, False)


@pytest.mark.parametrize("through_params", [True, False])
@pytest.mark.parametrize("key", ["plain", "grouped"])
@pytest.mark.parametrize("copied", [lambda pair: pair, copy.deepcopy])
def test_container_with_groups_stays_in_sync_with_params(through_params, key, copied):
    container = [{"plain": np.zeros(1), "grouped": Group(np.zeros(1), lr=2.0)}]
    container, opt = copied((container, fastopt.SGD(container, 1.0)))
    mirror = opt.params
    for value in (5.0, 7.0):
        (mirror if through_params else container)[0][key] = new = np.array([value])
        opt.step([{"plain": [1], "grouped": [1]}])
        assert new == value - (2 if key == "grouped" else 1)
        assert opt.params[0][key] is new
        assert mirror[0][key] is new is getattr(container[0][key], "params", container[0][key])


def test_params_mirror_survives_clearing_and_reverted_replacement():
    opt = fastopt.SGD([Group(w := np.zeros(1))], 1.0)
    mirror = opt.params
    mirror[0] = np.zeros(2)
    with pytest.raises(ValueError, match="was replaced"):
        opt.step([[1]])
    mirror[0] = w
    opt.step([[1]])
    mirror.clear()
    opt.step([[1]])
    assert opt.params[0] is w == -2


def test_error_for_layer_object_suggests_attributes():
    with pytest.raises(TypeError, match="Attributes"):
        fastopt.SGD([Plain(np.zeros(1), np.zeros(1))])


@pytest.mark.parametrize("kind", [Layer, Mutable, Frozen, SimpleNamespace])
@pytest.mark.parametrize("gradient_kind", [Layer, Mutable, dict, lambda W, b: {"W": W, "b": b, "other": 1}])
@pytest.mark.parametrize(
    ("bias", "grad"),
    [
        (1.0, 2.0),
        (1.0, np.array(1.0)),
        (1.0, np.ones(1)),
        (np.float32(1), np.float64(2)),
        (0, 0.5),
        ([0.0, 0.0], np.ones(2)),
        (np.arange(2), np.ones(2)),
        (np.arange(2), fastopt.RowGrad([0], [1.0])),
        (SimpleNamespace(scale=[{"c": 1.0}]), {"scale": [{"c": 3.0}]}),
    ],
)
def test_gradient_for_an_untrainable_field_raises(kind, gradient_kind, bias, grad):
    model = kind(W=np.zeros(2), b=bias)
    opt = fastopt.SGD([model], 1.0)
    with pytest.raises(TypeError, match=r"params\[0\]\.b.* cannot be updated in place"):
        opt.step([gradient_kind(W=np.ones(2), b=grad)])
    opt.step([gradient_kind(W=np.ones(2), b=None)])
    assert (model.W == -1).all()


def test_gradient_for_an_untrainable_item_is_found_by_position():
    for params, grads in [
        (Layer(np.zeros(1), 1.0), ([1.0], 2.0)),
        (Layer(np.zeros(1), 1.0), LayerGrads([1.0], 2.0)),
        (Layer([np.zeros(1), 1.0], None), {"W": [[1.0], 2.0]}),
    ]:
        with pytest.raises(TypeError, match=r"params\.(b|W\[1\]) is a builtins.float"):
            fastopt.SGD(params).step(grads)


@pytest.mark.peers
@pytest.mark.parametrize("library", ["jax.numpy", "torch"])
def test_gradient_for_an_array_of_another_library_raises(library):
    ones = pytest.importorskip(library).ones
    model = Mutable(np.zeros(2), ones(2))
    opt = fastopt.SGD(model)
    opt.step(dataclasses.replace(model, W=np.ones(2)))
    for grad in (ones(2), np.ones(2)):
        with pytest.raises(TypeError, match=r"params\.b is a"):
            opt.step(Mutable(np.ones(2), grad))


def test_copied_default_and_zero_settings_are_not_gradients():
    Dense = dataclasses.make_dataclass("Dense", ["W", ("dropout", float, 0.1), ("width", int, 1)], slots=True)
    model = Dense(np.zeros(1), 0.5, 7)
    opt = fastopt.SGD(model, 1.0)
    grads = Dense(np.ones(1), float("0.5"), 7)
    for grad in (grads, Dense(np.ones(1)), Dense(np.ones(1), 0.0, 0), grads):
        opt.step(grad)
        model.dropout /= 2
    assert model.W == -4
