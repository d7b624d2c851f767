"""Asks the installed library for its ops, by standing in for ONNX Runtime as it registers them."""

import ctypes
import functools

import glufuse

_POINTER = ctypes.c_void_p
# Indices from plugin/ort/abi.h.
_SLOTS, _ADD_TO_DOMAIN, _GET_NAME = 300, 27, 2
_kept = []  # the library remembers each table by its address


@functools.cache
def op_names():
    names = set()

    @ctypes.CFUNCTYPE(_POINTER, _POINTER, ctypes.POINTER(_POINTER))
    def add(domain, op):
        get_name = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.POINTER(_POINTER))(op[_GET_NAME])
        names.add(get_name(op).decode())

    succeed = ctypes.CFUNCTYPE(_POINTER)(lambda: None)
    table = (_POINTER * _SLOTS)(*[ctypes.cast(succeed, _POINTER)] * _SLOTS)
    table[_ADD_TO_DOMAIN] = ctypes.cast(add, _POINTER)
    version = ctypes.create_string_buffer(b"1.20.0")
    getters = [
        ctypes.CFUNCTYPE(_POINTER)(functools.partial(ctypes.addressof, target))
        for target in (table, version)
    ]
    base = (_POINTER * 2)(*(ctypes.cast(getter, _POINTER) for getter in getters))
    _kept.append(table)
    assert ctypes.CDLL(glufuse.library_path()).RegisterCustomOps(None, base) == 0
    return names
