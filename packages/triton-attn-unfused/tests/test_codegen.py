import re

import pytest
import torch

import triton_attn_unfused as attn
from testkit.compiler_rules import (
    assert_hoppers_own,
    assert_safe_products,
    assert_threads_agree_on_sums,
    assert_wide_copies,
)
from testkit.examples import core_cases
from testkit.offline import TARGETS
from testkit.runtime import forget_plans
from triton_attn_unfused._runtime import launch
from triton_attn_unfused._runtime.gpu import TRITON_RELEASE
from triton_attn_unfused._runtime.row_formats import FORMATS
from triton_attn_unfused._sparse_ops import sparse_gradients_op
from triton_attn_unfused.compat.flash_attn import flash_attn_with_kvcache

pytestmark = pytest.mark.compiler


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("dtype", "q_len", "dim"),
    [(torch.bfloat16, 80, 256), (torch.bfloat16, 1, 256), (torch.bfloat16, 64, 576), (torch.float32, 80, 128)],
    ids=str,
)
def test_the_hungriest_tiles_fit_in_shared_memory(dtype, q_len, dim, target, offline):
    driver, k = offline(target), torch.zeros(1, 80, 1, dim, dtype=dtype)
    matrix = torch.zeros(1, 1, q_len, 80)
    attn.attention_with_probs(k[:, :q_len], k, k, mask=matrix)
    attn.weighted_sum(matrix, k)
    assert len(driver.launches) == 2
    assert_safe_products(driver)


@pytest.mark.parametrize("target", TARGETS)
def test_the_hungriest_key_mass_fits_in_shared_memory(target, offline):
    driver, k = offline(target), torch.zeros(1, 80, 1, 256, dtype=torch.bfloat16)
    attn.key_mass(k, k, mask=torch.zeros(80, 80))
    assert len(driver.launches) == 2
    assert_safe_products(driver)


@pytest.mark.parametrize("target", TARGETS)
def test_the_chunked_backward_pass_compiles(target, offline):
    driver, q = offline(target), torch.zeros(1, 32, 1, 128, dtype=torch.bfloat16, requires_grad=True)
    attn.attention(q, q, q, mask=torch.zeros(32, requires_grad=True)).backward(q.detach())
    assert len(driver.launches) == 7
    assert_safe_products(driver)
    assert_threads_agree_on_sums(driver)


def attend_and_go_back(dim, dtype, **options):
    q = torch.zeros(1, 80, 2, dim, dtype=dtype, requires_grad=True)
    attn.attention(q, q[:, :, :1], q[:, :, :1], **options).backward(q.detach())


@pytest.mark.parametrize("target", core_cases(TARGETS, "sm_80"))
def test_the_fused_backward_pass_compiles_with_every_option(target, offline):
    driver, per_head = offline(target), dict.fromkeys(["alibi", "sinks"], torch.zeros(2))
    attend_and_go_back(
        128, torch.bfloat16, mask=torch.zeros(80, 80), causal=True, window=9, softcap=2.0, dropout=0.1, **per_head
    )
    assert len(driver.launches) == 3
    assert_safe_products(driver)


@pytest.mark.parametrize("target", ["sm_86", "sm_90", "gfx942"])
@pytest.mark.parametrize(("dim", "dtype"), [(256, torch.float16), (576, torch.float16), (128, torch.float32)], ids=str)
def test_the_hungriest_backward_tiles_fit_in_shared_memory(dim, dtype, target, offline):
    driver = offline(target)
    attend_and_go_back(dim, dtype, mask=torch.zeros(80, 80) if target == "sm_90" else None)
    assert len(driver.launches) == 3
    assert_safe_products(driver)


def test_older_gpus_multiply_float32_on_tensor_cores(offline):
    """Summed one product at a time, the error would be more than twice PyTorch's."""
    driver = offline("sm_86")
    attend_and_go_back(128, torch.float32)
    assert ["mma.sync" in kernel.asm["ptx"] for kernel in driver.kernels] == [True] * 3


def attend_to_wide_float32_values_and_go_back():
    q, v = torch.zeros(1, 40, 2, 40, requires_grad=True), torch.zeros(1, 40, 2, 300)
    attn.attention(q, q, v).backward(v)


def attend_with_split_keys():
    k = torch.zeros(1, 700, 2, 32)
    attn.attention(k[:, :1], k, k)


def take_stats_under_a_mask():
    q = torch.zeros(1, 70, 2, 32, dtype=torch.bfloat16)
    attn.row_stats(q, q, mask=torch.ones(70, 70, dtype=torch.bool))


@pytest.mark.parametrize(
    "call", [attend_to_wide_float32_values_and_go_back, attend_with_split_keys, take_stats_under_a_mask]
)
def test_threads_agree_on_sums_where_each_has_one_product(call, offline):
    driver = offline()
    call()
    assert_threads_agree_on_sums(driver)


@pytest.mark.core
def test_the_backward_pass_of_a_padded_batch_uses_wgmma_safely(offline):
    driver = offline()
    attend_and_go_back(64, torch.float16, mask=torch.ones(80, dtype=torch.bool), causal=True)
    assert ["wgmma" in kernel.asm["ptx"] for kernel in driver.kernels] == [True] * 3
    assert_safe_products(driver)


@pytest.mark.parametrize("target", core_cases(TARGETS, "sm_90"))
@pytest.mark.parametrize("kind", ["mla", "fp8"])
def test_the_sparse_backward_pass_compiles(kind, target, offline):
    def attend(q, k_cache, v_cache, slots):
        out, lse = q[..., :512], torch.zeros(q.shape[:2])
        inputs = q, k_cache, v_cache, slots, None, lse[0], False, *[None] * 9, False
        sparse_gradients_op(out, lse, out, lse, kind == "mla", kind == "mla", False, *inputs, "triton")

    driver = offline(target)
    attend_to_latents(8, 64, kind, attend=attend)
    assert len(driver.launches) == 1
    assert_safe_products(driver)
    assert_threads_agree_on_sums(driver)


@pytest.mark.parametrize("shape", [(32, 512, 12, 64), (4, 1024, 32, 128)], ids=str)
def test_hopper_stores_probabilities_straight_from_registers(shape, offline, monkeypatch):
    monkeypatch.undo()  # results this large are not worth poisoning
    monkeypatch.setattr("triton_attn_unfused._runtime.gpu.GLUON_RELEASES", [])
    driver, q = offline(), torch.empty(shape, dtype=torch.float16)
    attn.attention_with_probs(q, q, q)
    sass = driver.kernels[-1].asm["sass"]
    assert sass.count("WARPGROUP.DEPBAR") < sass.count("HGMMA") / 2  # it does not wait for each product in turn
    last = sass.rindex("HGMMA")
    end = re.compile(r"BRA (LBB\d+)").search(sass, last)
    second_pass = sass[sass.index(f"{end[1]}:") : end.start()]
    assert "STG.E.128" in second_pass
    assert not re.search(r"\bSTSM?\b", second_pass)


@pytest.mark.core
def test_a_padding_mask_keeps_the_loops_reading_ahead_and_their_stores_wide(offline):
    driver, q = offline(), torch.zeros(2, 128, 2, 64, dtype=torch.float16)
    attn.attention_with_probs(q, q, q, mask=torch.ones(2, 1, 1, 128, dtype=torch.bool))
    ptx = driver.kernels[0].asm["ptx"]
    assert "cp.async" in ptx
    assert "st.global.b16" not in ptx


@pytest.mark.parametrize(
    ("dim", "function"), [(256, attn.attention), pytest.param(128, attn.attention_with_probs, marks=pytest.mark.core)]
)
def test_hopper_has_its_own_kernels_for_large_dense_calls(dim, function, offline):
    driver, q = offline(), torch.empty(1, 1024, 16, dim, dtype=torch.float16)
    function(q, q, q, causal=True)
    assert_hoppers_own(driver.kernels[0])
    assert_safe_products(driver)


def test_descriptors_follow_each_calls_own_sizes(offline, monkeypatch):
    """In generated code, as in Triton's own launch."""
    driver, stored = offline(compiling=False), torch.empty(3, 2048, 16, 128, dtype=torch.float16)
    for releases in (launch.DIRECT_RELEASES, []):
        monkeypatch.setattr(launch, "DIRECT_RELEASES", releases)
        forget_plans()
        for length in (2048, 1280):
            attn.attention(*stored[:, None, :length], out=stored.new_empty(1, length, 16, 128))
            passed = driver.launches[-1].arguments
            if TRITON_RELEASE >= (3, 6):
                start = passed.index(stored[2].data_ptr())
                assert passed[start + 1 : start + 9] == [1, 16, length, 128, 8, 128, 2048, 1]


@pytest.mark.parametrize("dim", [64, 128])
def test_hoppers_causal_attention_is_safe_from_its_assembler(dim, offline):
    driver, q = offline(), torch.zeros(1, 128, 1, dim, dtype=torch.float16)
    attn.attention(q, q, q, causal=True)
    assert "wgmma" in driver.kernels[0].asm["ptx"]
    assert_safe_products(driver)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_narrow_values_are_safe_from_hoppers_assembler(dtype, offline):
    driver, (q, k, v) = (
        offline(),
        (torch.zeros(1, *shape, dtype=dtype) for shape in [(21, 4, 24), (70, 2, 24), (70, 2, 8)]),
    )
    options = {"mask": torch.zeros(70), "alibi": torch.zeros(4), "softcap": 1.5, "sinks": torch.zeros(4)}
    attn.attention(q, k, v, **options)
    attn.attention_with_probs(q, k[:, :16], v[:, :16], mask=torch.zeros(21, 16, dtype=dtype), causal=True)
    assert len(driver.launches) == 2
    assert_safe_products(driver)


@pytest.mark.parametrize(("heads", "kv_heads"), [(32, 8), (8, 1)])
def test_one_query_on_a_long_context_fills_the_gpu(heads, kv_heads, offline):
    driver, k = offline(), torch.empty(1, 1, kv_heads, 64, dtype=torch.float16).expand(-1, 65536, -1, -1)
    attn.attention(k.new_zeros(1, 1, heads, 64), k, k)
    assert driver.launches[0].grid[0] >= 132


def test_aligned_lengths_move_16_bytes_at_a_time(offline):
    driver, q = offline(), torch.zeros(2, 128, 2, 64, dtype=torch.float16)
    scores = attn.scores(q, q)
    assert_wide_copies(driver)
    attn.softmax(scores, causal=True)
    assert_wide_copies(driver)


def attend_to_latents(queries, heads, kind="mla", dtype=torch.bfloat16, attend=attn.sparse_attention):
    cache = torch.zeros(4, 656, dtype=torch.uint8) if kind == "fp8" else torch.zeros(4, 1, 576, dtype=dtype)
    values = {"mla": cache[..., :512], "apart": cache.clone(), "fp8": cache}[kind]
    slots = torch.zeros(1, 2048, dtype=torch.int32).expand(queries, -1)
    attend(torch.zeros(1, heads, 576, dtype=dtype).expand(queries, -1, -1), cache, values, slots)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("kind", "dtype"), [("mla", torch.bfloat16), ("apart", torch.float32)], ids=str)
def test_sparse_tiles_fit_in_shared_memory(kind, dtype, target, offline):
    driver = offline(target)
    attend_to_latents(8, 128, kind, dtype)
    assert len(driver.launches) == 2
    assert_safe_products(driver)


def attend_to_two_caches(queries, heads, format, extra_format):
    caches = [torch.zeros(2, 64, FORMATS[each].row_bytes, dtype=torch.uint8) for each in (format, extra_format)]
    q, slots = torch.zeros(queries, heads, 512).bfloat16(), torch.zeros(queries, 128).int()
    options = {"extra_cache": caches[1], "extra_slots": slots, "extra_format": extra_format, "counts": slots[:, 0]}
    attn.sparse_attention(q, caches[0], caches[0], slots, paged=True, format=format, **options)


@pytest.mark.parametrize("target", core_cases(TARGETS, "sm_90"))
def test_two_quantized_caches_fit_in_shared_memory(target, offline):
    driver = offline(target)
    attend_to_two_caches(300, 64, "v4", "v41_fp4")
    assert len(driver.launches) == 1
    assert_safe_products(driver)
    if target == "sm_90":
        assert_hoppers_own(driver.kernels[0])


@pytest.mark.parametrize("target", ["sm_80", "sm_86", "gfx942"])
@pytest.mark.parametrize(("dim", "kv_heads"), [(128, 2), (576, 1)])
def test_scaled_caches_fit_in_shared_memory(dim, kv_heads, target, offline):
    driver, cache = offline(target), torch.zeros(4, kv_heads, dim).to(torch.float8_e4m3fn)
    q, slots = torch.zeros(16, 64, dim).half(), torch.zeros(16, 2048).int()
    attn.sparse_attention(q, cache, cache[..., :512] if kv_heads == 1 else cache.clone(), slots, k_scale=1, v_scale=1)
    assert len(driver.launches) == 2


def test_mla_rows_are_read_once(offline):
    driver = offline("sm_80")
    attend_to_latents(400, 16)
    (kernel,) = driver.kernels
    assert len(re.findall(r"tt\.load .*ptr<bf16>>", kernel.asm["ttir"])) == 2 * 9  # chunks of q and of a row


@pytest.mark.core
def test_the_portable_kernel_reads_mla_rows_once_and_overlaps_hoppers_products(offline, monkeypatch):
    monkeypatch.setattr("triton_attn_unfused._runtime.gpu.GLUON_RELEASES", [])
    driver = offline()
    attend_to_latents(64, 128)
    (kernel,) = driver.kernels
    assert len(re.findall(r"tt\.load .*ptr<bf16>>", kernel.asm["ttir"])) == 2 * 2  # pieces of q and of a row
    assert kernel.asm["sass"].count("WARPGROUP.DEPBAR") < kernel.asm["sass"].count("HGMMA") / 4
    assert_safe_products(driver)


@pytest.mark.core
@pytest.mark.parametrize(
    ("queries", "heads", "kind"), [(64, 16, "mla"), (300, 32, "fp8"), (300, 128, "mla"), (64, 64, "fp8")], ids=str
)
def test_hopper_has_its_own_kernel_for_mla(queries, heads, kind, offline):
    driver = offline()
    attend_to_latents(queries, heads, kind)
    assert_hoppers_own(driver.kernels[0])
    assert_safe_products(driver)


@pytest.mark.core
def test_hopper_has_its_own_kernel_for_mla_probabilities(offline):
    driver = offline()
    attend_to_latents(300, 16, "fp8", attend=attn.sparse_attention_with_probs)
    assert_hoppers_own(driver.kernels[0])
    assert_safe_products(driver)


def test_a_sweep_of_batch_sizes_compiles_few_sparse_kernels(offline):
    driver = offline()
    for queries in [*range(1, 300), 1000, 5000]:
        attend_to_latents(queries, 16)
    assert driver.kernel_count() <= 6


def attend_to_pages(queries, heads, cache, v_cache=None, dtype=torch.bfloat16, **options):
    q, table = (
        torch.zeros(queries, heads, 576 if v_cache is None else cache.shape[3], dtype=dtype),
        torch.zeros(queries, 64).int(),
    )
    values = v_cache if v_cache is not None else cache if cache.dtype == torch.uint8 else cache[..., :512]
    attn.paged_attention(q, cache, values, table, table[:, 0], **options)


@pytest.mark.parametrize("target", ["sm_86", "gfx942"])
@pytest.mark.parametrize(("heads", "dtype"), [(128, torch.bfloat16), (16, torch.float32)], ids=str)
def test_paged_tiles_fit_in_shared_memory(heads, dtype, target, offline):
    driver = offline(target)
    attend_to_pages(2, heads, torch.zeros(2, 16, 1, 576, dtype=dtype), dtype=dtype)
    assert len(driver.launches) == 3
    assert_safe_products(driver)


@pytest.mark.parametrize("target", TARGETS)
def test_appending_to_a_cache_compiles(target, offline):
    driver, new, caches = offline(target), torch.zeros(2, 1, 1, 16).half(), torch.zeros(2, 2, 16, 1, 16).half()
    flash_attn_with_kvcache(new, *caches, new, new, cache_seqlens=torch.zeros(2).int())
    assert driver.kernels[0].name == "paged_append_kernel"


@pytest.mark.core
@pytest.mark.parametrize("v32_heads", [16, 128, None], ids=["fp8 decode", "mla", "prefill"])
def test_hopper_has_its_own_kernels_for_paged_attention(v32_heads, offline):
    driver, codes = offline(), torch.zeros(2, 2, 16, 1, 128).to(torch.float8_e4m3fn)
    if v32_heads:
        attend_to_pages(2, v32_heads, torch.zeros(2, 16, 1, 656, dtype=torch.uint8))
    else:
        attend_to_pages(2, 32, *codes, k_scale=1.0, v_scale=1.0)
    assert_hoppers_own(driver.kernels[1])
    assert_safe_products(driver)
