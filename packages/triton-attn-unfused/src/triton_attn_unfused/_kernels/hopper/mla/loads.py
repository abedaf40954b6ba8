"""What the loading warps do for each tile.

They wait until a stage is free, put 64 rows there in q's dtype, with zeros for padding, and mark which are real.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from ...._runtime.device_gluon import arrive_together, copy_vectors
from ...._runtime.device_pages import slot_offsets
from ...cache_rows import is_real_slot
from ..layouts import rows_layout
from .pipeline import LATENT_DIM, wait_until_served
from .row_formats import decode_codes, fetch_codes, fetch_ropes, read_codes


@gluon.jit
def by_row(COUNT: gl.constexpr):
    """An `arange` over rows that are to be copied. Eight threads take a 128-byte line."""
    return gl.arange(0, COUNT, gl.SliceLayout(1, rows_layout(8, 8, gl.num_warps())))


@gluon.jit
def by_thread(COUNT: gl.constexpr):
    return gl.arange(0, COUNT, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def _copy_rows(latents, ropes, row_ptr, exists, HAS_ROPE: gl.constexpr):
    copy_vectors(latents, row_ptr, exists)
    if HAS_ROPE:
        copy_vectors(ropes, row_ptr + LATENT_DIM, exists)


@gluon.jit
def copy_q(q_ptr, exists, shared, step, CONFIG: gl.constexpr):
    """For the task that starts at `step`, whose `loaded` barrier waits for these copies too."""
    wait_until_served(shared, step - 2)  # so that `weighed` is at most one step behind, as its one bit of phase needs
    mbarrier.wait(shared.weighed.index(0), (step - 1) & 1)
    _copy_rows(shared.q_latent.index(0), shared.q_rope.index(0), q_ptr, exists, CONFIG.has_rope)


@gluon.jit
def _locate(cache, kv_head, slot):
    row_ptr = cache.ptr + kv_head * cache.head_stride + slot_offsets(slot, cache.pages)
    return row_ptr, is_real_slot(slot, cache.pages.num_slots)


@gluon.jit
def fetch_tile(cache, kv_head, slot, pairs, scales):
    row_ptr, real = _locate(cache, kv_head, slot)
    fetch_codes(pairs, scales, row_ptr, real, slot, cache.pages, cache.ROW)


@gluon.jit
def fill_stage(cache, kv_head, shared, pairs, scales, step, slot, next_slot, CONFIG: gl.constexpr):
    """Start a tile's rows on their way, and return which are real."""
    latents, ropes = shared.latents.index(step & 1), shared.ropes.index(step & 1)
    row_ptr, real = _locate(cache, kv_head, slot)
    if cache.ROW is None:
        wait_until_served(shared, step - 2)
        _copy_rows(latents, ropes, row_ptr, real, CONFIG.has_rope)
    elif CONFIG.fetches_ahead:
        codes, scale_words = read_codes(pairs, scales, cache.ROW)
        fetch_tile(cache, kv_head, next_slot, pairs, scales)
        wait_until_served(shared, step - 2)
        fetch_ropes(latents, ropes, row_ptr, real, cache.ROW, CONFIG.has_rope)
        decode_codes(latents, codes, scale_words, cache.ROW)
    else:  # there is no room but the stage itself
        wait_until_served(shared, step - 2)
        fetch_tile(cache, kv_head, slot, latents, scales)
        fetch_ropes(latents, ropes, row_ptr, real, cache.ROW, CONFIG.has_rope)
        codes, scale_words = read_codes(latents, scales, cache.ROW)
        decode_codes(latents, codes, scale_words, cache.ROW)
    return real


@gluon.jit
def publish_stage(shared, step, is_real, tiles_left):
    async_copy.mbarrier_arrive(shared.loaded.index(step & 1), increment_count=False)
    shared.real.index(step & 1).store(is_real.to(gl.int32))
    shared.tiles_left.index(step & 1).store(by_thread(1) + tiles_left)
    arrive_together(shared.loaded.index(step & 1))
