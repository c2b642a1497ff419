"""Speeds Triton's interpreter up several times, by leaving out work that has no effect or was done before."""

from dataclasses import replace

import numpy as np
from triton.language import core, semantic
from triton.runtime import interpreter


def _name_of(dtype):
    return dtype.name, getattr(dtype, "const", None)


def _reuse_types():
    """Every operation builds its result's type and shape anew, which takes longer than its arithmetic."""
    build_type, build_tensor, find_dtype = (
        core.block_type.__init__,
        core.tensor.__init__,
        interpreter._get_np_dtype,
    )
    types, tensors, dtypes = {}, {}, {}

    def copy_type(self, element_ty, shape):
        key = (_name_of(element_ty), *(getattr(size, "value", size) for size in shape))
        if key not in types:
            build_type(self, element_ty, shape)
            types[key] = vars(self).copy()
        vars(self).update(types[key])

    def copy_tensor(self, handle, type):
        if type.name not in tensors:
            build_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)

    def known_dtype(dtype):
        if dtype.name not in dtypes:
            dtypes[dtype.name] = find_dtype(dtype)
        return dtypes[dtype.name]

    core.block_type.__init__, core.tensor.__init__, interpreter._get_np_dtype = (
        copy_type,
        copy_tensor,
        known_dtype,
    )


def _keep_equal_shapes():
    broadcast = semantic.TritonSemantic.broadcast_impl_value

    def broadcast_if_unequal(self, left, right):
        shapes = [each.type.shape.values if each.type.is_block() else [] for each in (left, right)]
        return (left, right) if shapes[0] == shapes[1] else broadcast(self, left, right)

    semantic.TritonSemantic.broadcast_impl_value = broadcast_if_unequal


def _tabulate_narrow_floats():
    """FP8 and bf16 have few enough values for Triton to convert each of them once."""
    convert, tables = interpreter._convert_float, {}

    def look_up(values, source, result, rounding):
        if source.primitive_bitwidth > 16:
            return convert(values, source, result, rounding)
        key, bits = (source.name, result.name, rounding), f"uint{source.primitive_bitwidth}"
        if key not in tables:
            tables[key] = convert(
                np.arange(1 << source.primitive_bitwidth, dtype=bits), source, result, rounding
            )
        return tables[key][values.view(bits)]

    interpreter._convert_float = look_up


def skip_idle_work():
    _reuse_types()
    _tabulate_narrow_floats()
    _keep_equal_shapes()
    # Outside debug mode, Triton computes an overflow check for each integer operation and then drops it.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # Each call of a device function patches the language anew, though a launch undoes that only at its end.
    launch, patch_language, patched_for = interpreter.GridExecutor.__call__, interpreter._patch_lang, set()

    def launch_unpatched(self, *args, **kwargs):
        patched_for.clear()
        return launch(self, *args, **kwargs)

    def patch_once_for_each_module(function):
        if function.__module__ in patched_for:
            return None
        patched_for.add(function.__module__)
        return patch_language(function)

    interpreter.GridExecutor.__call__ = launch_unpatched
    interpreter._patch_lang = patch_once_for_each_module
