"""Faulty kernels, which the `sanitizer` session must notice before its silence on the real ones means anything."""

import torch
import triton
import triton.language as tl


@triton.jit
def overrun_kernel(x_ptr):
    tl.store(x_ptr, tl.load(x_ptr + 4))


@triton.jit
def race_kernel(x_ptr):
    code: tl.constexpr = "{ .shared .b32 cell; st.volatile.shared.b32 [cell], $1; ld.volatile.shared.b32 $0, [cell]; }"
    index = tl.arange(0, 128)
    tl.store(x_ptr + index, tl.inline_asm_elementwise(code, "=r,r", [index], tl.int32, is_pure=False, pack=1))


def test_memcheck():
    x = torch.zeros(4, device="cuda")
    overrun_kernel[(1,)](x)
    assert x.isfinite().all()


def test_racecheck():
    x = torch.zeros(128, dtype=torch.int32, device="cuda")
    race_kernel[(1,)](x)
    assert x.max() < 128
