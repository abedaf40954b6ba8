"""Make the interpreter fail on any access outside the launch's tensors, even a load whose value goes unused.

It also fails on a false hint about addresses, which a compiler would believe.
"""

import numpy as np
from triton.runtime import interpreter


def _span(argument):
    tensor = argument.base if hasattr(argument, "base") else argument  # unwrap `triton.reinterpret`
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size() * (tensor.numel() > 0)


def _spans(argument):
    if isinstance(argument, tuple):
        return [span for member in argument for span in _spans(member)]
    return [_span(argument)] if hasattr(argument, "data_ptr") else []


def _check_hint(handle, name, values):
    step = max(handle.dtype.element_ty.primitive_bitwidth // 8, 1) if handle.dtype.is_ptr() else 1
    for axis, value in enumerate(values):
        rows = np.moveaxis(np.atleast_1d(handle.data), axis, -1)
        if name == "tt.contiguity":
            holds = rows.shape[-1] % value == 0 and (np.diff(rows.reshape(-1, value)) == step).all()
        else:
            holds = name == "tt.divisibility" and (rows % value == 0).all()
        if not holds:
            raise ValueError(f"false hint: {name} of {values}")


def install():
    interpreter.TensorHandle.set_attr = _check_hint  # the interpreter never reads a hint back
    executor, builder = interpreter.GridExecutor, interpreter.InterpreterBuilder
    run, load, store = executor.__call__, builder.create_masked_load, builder.create_masked_store
    atomic, spans = builder.create_atomic_rmw, []

    def check(access, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        inside = np.zeros(addresses.shape, dtype=bool)
        for start, end in spans:
            inside |= (addresses >= start) & (addresses < end)
        if not inside.all():
            raise IndexError(f"{access} outside every tensor of the launch")

    def checked_run(self, *args, **kwargs):
        spans[:] = _spans((*args, *kwargs.values()))
        with np.errstate(all="ignore"):  # NaN and overflow in masked lanes are as harmless as on a GPU
            return run(self, *args, **kwargs)

    def checked_load(self, pointers, mask, *args, **kwargs):
        check("load", pointers, mask)
        return load(self, pointers, mask, *args, **kwargs)

    def checked_store(self, pointers, value, mask, *args, **kwargs):
        check("store", pointers, mask)
        return store(self, pointers, value, mask, *args, **kwargs)

    def checked_atomic(self, operation, pointers, value, mask, *args, **kwargs):
        check("atomic", pointers, mask)
        return atomic(self, operation, pointers, value, mask, *args, **kwargs)

    executor.__call__, builder.create_atomic_rmw = checked_run, checked_atomic
    builder.create_masked_load, builder.create_masked_store = checked_load, checked_store
