"""Dense attention's tiles and splits. Hopper's were measured; the others are the largest that fit."""

import torch

from ..._runtime.gpu import MIN_DOT, TRITON_RELEASE, multiprocessors
from ..._runtime.sizes import maximum, minimum
from ..tiles import FOUR_PROGRAMS, THREE_PROGRAMS, Tile, dim_block, first_that_fits, is_hopper, swizzled_alike

DENSE_TILES = (Tile(64, 64, 4, 3), Tile(64, 64, 4, 2), Tile(64, 32, 4, 2), Tile(32, 32, 4, 1))
DENSE_FEW_ROWS_TILES = (Tile(MIN_DOT, 64, 4, 3), Tile(MIN_DOT, 32, 4, 2), Tile(MIN_DOT, 32, 4, 1))
DENSE_FLOAT32_TILES = (Tile(32, 32, 4, 2), Tile(32, 32, 4, 1))
# Vectors up to this wide stay on the chip; wider ones are read again for each tile, a chunk at a time.
# Wider values are divided among programs.
BLOCK_BYTES, CHUNK_BYTES = 512, 128
MIN_SPLIT_KEYS = 128
DENSE_RESIDENT = 2  # programs on a multiprocessor that keep memory busy
DENSE_MERGE_SPLITS = (16, 256)
MASK_SCAN = 512  # keys of a padding mask that are read at a time, ahead of the loop

BACKWARD_TILES = (Tile(64, 32, 4, 2), Tile(32, 32, 4, 2), Tile(32, 16, 4, 1), Tile(16, 16, 4, 1))
HOPPER_BACKWARD_TILES = {  # by the size of an element and the widest block
    (2, 64): (Tile(64, 64, 4, 3), Tile(32, 64, 4, 3, THREE_PROGRAMS)),
    (2, 128): (Tile(128, 64, 8, 3), Tile(32, 64, 4, 3)),
    (2, 256): (Tile(128, 32, 8, 3), Tile(64, 64, 8, 2)),
    (4, 64): (Tile(64, 64, 4, 2), Tile(64, 64, 4, 2)),
    (4, 128): (Tile(64, 32, 4, 2), Tile(32, 128, 8, 1)),
}
SECTION_BYTES = 2**25  # of queries and gradients of the output, which L2 must hold


def vector_blocks(q: torch.Tensor, v_dim: int, batch_invariant: bool = False) -> tuple[int, int]:
    """How many elements of a key, and of a value, a tile holds."""
    dim, size = q.shape[3], q.element_size()
    # PyTorch sums a lone float32 query's products as a tree. Only short chunks are about as exact.
    is_lone = size == 4 and BLOCK_BYTES // 2 < dim * size <= BLOCK_BYTES and not batch_invariant and q.shape[1] == 1
    block = dim_block(dim, (BLOCK_BYTES if dim * size <= BLOCK_BYTES and not is_lone else CHUNK_BYTES) // size)
    return block, dim_block(v_dim, BLOCK_BYTES // size)


def _hopper_dense_tile(q: torch.Tensor, rows: int, v_dim: int, mask_bytes: int) -> Tile | None:
    widest = max(q.shape[3], v_dim)
    if q.dtype == torch.float32:
        if rows <= MIN_DOT:
            return Tile(MIN_DOT, 64 if widest <= 128 else 32, 4, 2)
        return Tile(64, 64, 4, 2) if widest <= 64 else Tile(128, 32, 8, 2) if rows > 64 else Tile(64, 32, 4, 2)
    if rows <= MIN_DOT or widest > 256:
        return None
    if widest <= 64:
        return Tile(64, 64, 4, 3, THREE_PROGRAMS if mask_bytes else FOUR_PROGRAMS)
    if widest <= 128:
        return Tile(128, 64, 8, 3) if mask_bytes and rows > 64 else Tile(64, 64, 4, 3)
    return Tile(128, 32, 8, 3) if rows > 64 else None


def dense_tile(q: torch.Tensor, rows: int, v_dim: int, mask_bytes: int) -> Tile:
    dim, size, (block, v_block) = q.shape[3], q.element_size(), vector_blocks(q, v_dim)
    if is_hopper(q.device) and (tile := _hopper_dense_tile(q, rows, v_dim, mask_bytes)):
        return tile

    def bytes_needed(tile: Tile) -> int:
        stage = tile.keys * ((block + v_block) * size + tile.rows * mask_bytes)
        queries = tile.rows * block * size * (1 if dim <= block else tile.num_stages)
        return tile.num_stages * stage + queries + tile.rows * tile.keys * 4

    tiles = DENSE_FLOAT32_TILES if size == 4 else DENSE_FEW_ROWS_TILES if rows <= MIN_DOT else DENSE_TILES
    return first_that_fits(tiles, bytes_needed, q.device)


def attention_tile(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor | None, rows: int, mask_bytes: int) -> Tile:
    """`rows` counts a key head's queries. `mask_bytes` is the size of a mask's element if every tile reads it."""
    v_dim = 0 if v is None else v.shape[3]
    tile = dense_tile(q, rows, v_dim, mask_bytes)
    uses_wgmma = tile.rows >= 64 and is_hopper(q.device)
    if uses_wgmma and v is not None and not swizzled_alike((q, k, v), vector_blocks(q, v_dim)):
        return Tile(32, tile.keys, 4, tile.num_stages)
    return tile


def for_probs(tile: Tile, alignment: int) -> Tile:
    """The tile, with more registers where storing probabilities needs them: if unaligned, and always on Triton 3.9."""
    needs_more = alignment == 1 or TRITON_RELEASE >= (3, 9)
    return tile._replace(registers=THREE_PROGRAMS) if tile.registers and needs_more else tile


def key_mass_tile(q: torch.Tensor, mask_bytes: int) -> Tile:
    # Here it is the queries that are read ahead, which leaves no room for a tall tile.
    return dense_tile(q, minimum(q.shape[1], 64), 0, mask_bytes)


def gradient_blocks(q: torch.Tensor, v_dim: int) -> tuple[int, int]:
    """`vector_blocks` for the backward pass, where a block is also what one program sums."""
    limit = BLOCK_BYTES // q.element_size()
    return dim_block(q.shape[3], limit), dim_block(v_dim, limit)


def backward_tiles(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out_grad: torch.Tensor, mask_bytes: int
) -> tuple[Tile, Tile]:
    """For the gradient of q, and for those of k and v."""
    size, blocks = q.element_size(), gradient_blocks(q, v.shape[3])
    is_whole = max(q.shape[3], v.shape[3]) <= max(blocks)
    if is_hopper(q.device) and is_whole and swizzled_alike((q, k, v, out_grad), blocks):
        for_q, for_kv = HOPPER_BACKWARD_TILES[size, max(*blocks, 64)]
        if not mask_bytes:  # whose tiles need room too
            return for_q, for_kv
        return for_q._replace(num_stages=2), for_kv._replace(keys=64)

    def bytes_needed(tile: Tile) -> int:
        vectors = (tile.rows + tile.num_stages * tile.keys) * sum(blocks) * size
        return vectors + tile.rows * tile.keys * (8 + tile.num_stages * mask_bytes)

    # The 64-row tile is skipped on Hopper, where it would use wgmma and so need `swizzled_alike`, and above 128
    # elements, where it spills.
    tiles = BACKWARD_TILES if size == 2 and max(blocks) <= 128 and not is_hopper(q.device) else BACKWARD_TILES[1:]
    tile = first_that_fits(tiles, bytes_needed, q.device)
    return tile, Tile(tile.keys, tile.rows, 8 if sum(blocks) > 256 else 4, tile.num_stages)


def backward_section(rows: int, row_bytes: int) -> int:
    """How many key heads to interleave under a causal mask, so that no long program starts last.

    On an H200 that saves a sixth of the time of both passes, with 32 heads on 8 and 2,048 tokens.
    """
    return maximum(SECTION_BYTES // (rows * row_bytes), 1)


def dense_splits(programs: int, keys: int, device: torch.device) -> int | None:
    """Into how many splits to cut the keys that each program sees, so that the GPU is full. None for no split-K."""
    wanted = DENSE_RESIDENT * multiprocessors(device) // maximum(programs, 1)
    if (keys > 4 * MIN_SPLIT_KEYS) & (wanted > 1):  # fewer keys are done before a merge could start
        return minimum(minimum(wanted, keys // MIN_SPLIT_KEYS), DENSE_MERGE_SPLITS[-1])
    return None
