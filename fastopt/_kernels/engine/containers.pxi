# Walks the containers of parameters and gradients.
#
# Both walks run on every step, so plain lists, tuples and dicts are handled here and only other containers
# call back into Python. `Branch` and `Watch` are defined in _core/tree.py.

from cpython.dict cimport PyDict_GetItemWithError
from cpython.ref cimport PyObject


cdef int flatten_grads(callbacks, node, grads, list flat_grads) except -1:
    """Store each gradient under `node`, a Branch or a parameter's index, at that index of `flat_grads`."""
    if type(node) is int:
        flat_grads[<Py_ssize_t> node] = grads
        return 0
    if grads is None:
        return 0
    cdef tuple children = (<tuple> node)[0]
    keys = (<tuple> node)[1]
    if keys is None and (type(grads) is list or type(grads) is tuple) and len(grads) == len(children):
        for index in range(len(children)):
            flatten_grads(callbacks, children[index], grads[index], flat_grads)
    elif keys is not None and type(grads) is dict and has_exact_keys(grads, keys):
        for index in range(len(children)):
            flatten_grads(callbacks, children[index], grads[keys[index]], flat_grads)
    else:
        for child, grad in zip(children, callbacks.get_child_grads(grads, node)):
            flatten_grads(callbacks, child, grad, flat_grads)
    return 0


cdef inline bint has_exact_keys(dict grads, tuple keys) except -1:
    for key in keys:
        if key not in grads:
            return False
    return len(grads) == len(keys)


cdef bint has_replaced_item(list watches) except -1:
    """Return whether any `(container, key, expected_item, getter)` now yields another object."""
    cdef tuple watch
    for index in range(len(watches)):
        watch = <tuple> watches[index]
        container, key = watch[0], watch[1]
        if type(container) is list:
            position = <Py_ssize_t> key
            if position >= len(<list> container) or (<list> container)[position] is not watch[2]:
                return True
        elif type(container) is dict:
            if PyDict_GetItemWithError(container, key) != <PyObject*> watch[2]:
                return True
        elif watch[3](container, key, None) is not watch[2]:
            return True
    return False
