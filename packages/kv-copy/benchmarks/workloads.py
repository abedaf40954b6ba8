"""bf16 rows, to and from random slots of a cache of 262,144."""

from functools import partial
from types import SimpleNamespace

import torch

import kv_copy
from benchkit import cuda_peers, peers
from benchkit.workload import SWEEP_SIZES, TWO_LAUNCHES, HostWorkload, Workload
from kv_copy._runtime.row_formats import FORMATS

SLOTS, PAGE_SIZE = 262144, 16
FP8 = torch.float8_e4m3fn


def random_rows(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def random_slots(count, num_slots=SLOTS):
    """Distinct, and never 0, which SGLang reserves."""
    return torch.randperm(num_slots - 1, device="cuda")[:count] + 1


def vllm_store():
    return peers.load("triton_reshape_and_cache_flash.py").triton_reshape_and_cache_flash


def in_vllm(contender, only_cuda=False):
    """A contender with each of vLLM's two kernels as its first argument."""
    cuda = {"vLLM CUDA": partial(contender, cuda_peers.cache_operator("reshape_and_cache_flash"))}
    return cuda if only_cuda else cuda | {"vLLM": lambda a: contender(vllm_store(), a)}


def write(tokens, heads, dim, with_values=True, inputs_in_l2=False):
    k_cache, v_cache = (random_rows(SLOTS // PAGE_SIZE, PAGE_SIZE, heads, dim) for _ in range(2))
    one = torch.ones((), device="cuda")

    def make():
        k, v = random_rows(2, tokens, heads, dim)
        return SimpleNamespace(k_cache=k_cache, v_cache=v_cache, slots=random_slots(tokens), k=k, v=v)

    def ours(a, backend):
        if with_values:
            kv_copy.scatter_kv(a.k_cache, a.v_cache, a.slots, a.k, a.v, paged=True, backend=backend)
        else:
            kv_copy.scatter(a.k_cache, a.slots, a.k, paged=True, backend=backend)
        return a.k_cache, a.v_cache

    def vllm(store, a):
        store(a.k, a.v, a.k_cache, a.v_cache, a.slots, "auto", one, one)
        return a.k_cache, a.v_cache

    def plain(a):
        a.k_cache.flatten(0, 1)[a.slots] = a.k
        if with_values:
            a.v_cache.flatten(0, 1)[a.slots] = a.v
        return a.k_cache, a.v_cache

    return Workload(
        f"`{'scatter_kv' if with_values else 'scatter'}` {tokens:,} x {heads} x {dim}" + ", in L2" * inputs_in_l2,
        make,
        ours,
        (in_vllm(vllm) if with_values else {}) | {"torch": plain},
        moved_bytes=(1 + with_values) * tokens * heads * dim * 4,
        decode_write=tokens == 64,
        inputs_in_l2=inputs_in_l2,
    )


def read(queries, k, dim):
    cache = random_rows(4 * SLOTS, dim)  # large enough that few rows are read twice

    def make():
        return SimpleNamespace(cache=cache, slots=random_slots(queries * k, len(cache)).view(-1, k))

    return Workload(
        f"`gather` {queries} x {k:,} rows of {dim}",
        make,
        lambda a, backend: kv_copy.gather(a.cache, a.slots, backend=backend),
        {"torch": lambda a: a.cache[a.slots]},
        moved_bytes=queries * k * dim * 4,
    )


def write_fp8(tokens, heads, dim, per_head=False):
    k_cache, v_cache = torch.zeros(2, SLOTS // PAGE_SIZE, PAGE_SIZE, heads, dim, dtype=FP8, device="cuda")
    scale = torch.rand(heads if per_head else 1, device="cuda") / 100 + 0.02

    def make():
        k, v = random_rows(2, tokens, heads, dim)
        return SimpleNamespace(k_cache=k_cache, v_cache=v_cache, slots=random_slots(tokens), k=k, v=v)

    def ours(a, backend):
        caches = a.k_cache, a.v_cache
        kv_copy.scatter_kv(*caches, a.slots, a.k, a.v, paged=True, k_scale=scale, v_scale=scale, backend=backend)
        return caches

    def vllm(store, a):
        store(a.k, a.v, a.k_cache, a.v_cache, a.slots, "fp8", scale, scale)
        return a.k_cache, a.v_cache

    def plain(a):
        for cache, rows in ((a.k_cache, a.k), (a.v_cache, a.v)):
            cache.view(torch.uint8).flatten(0, 1)[a.slots] = (rows / scale[:, None]).to(FP8).view(torch.uint8)
        return a.k_cache, a.v_cache

    return Workload(
        f"`scatter_kv` to fp8 {tokens:,} x {heads} x {dim}" + ", a scale per head" * per_head,
        make,
        ours,
        in_vllm(vllm, only_cuda=per_head) | {"torch": plain},  # vLLM's Triton path takes one scale
        moved_bytes=2 * tokens * heads * dim * 3,
        copy_limit=1.25,
        decode_fp8=lambda *caches: torch.stack([cache.half() for cache in caches]),
    )


def read_fp8(tokens, heads, dim):
    cache, scale = random_rows(SLOTS, heads, dim).to(FP8), torch.rand(heads, device="cuda")
    return Workload(
        f"`gather` from fp8 {tokens:,} x {heads} x {dim}",
        lambda: SimpleNamespace(slots=random_slots(tokens)),
        lambda a, backend: kv_copy.gather(cache, a.slots, scale=scale, dtype=torch.bfloat16, backend=backend),
        {"torch": lambda a: (cache.view(torch.uint8)[a.slots].view(FP8).bfloat16() * scale[:, None]).bfloat16()},
        moved_bytes=tokens * heads * dim * 3,
        copy_limit=1.25,
    )


def write_mla(tokens, fp8=False):
    cache = torch.zeros(SLOTS, 1, 656, dtype=torch.uint8, device="cuda") if fp8 else random_rows(SLOTS, 1, 576)
    scatter = kv_copy.scatter_mla_fp8 if fp8 else kv_copy.scatter_mla
    one = torch.ones((), device="cuda")

    def make():
        latent, rope = random_rows(tokens, 1, 512), random_rows(tokens, 1, 64)
        return SimpleNamespace(cache=cache, slots=random_slots(tokens), latent=latent, rope=rope)

    def ours(a, backend):
        scatter(a.cache, a.slots, a.latent, a.rope, backend=backend)
        return a.cache

    def sglang(a):
        parts = a.latent, a.rope
        if fp8:
            parts = peers.load("dsa_quant_k_cache.py").quantize_k_cache_separate(*parts)
        peers.load("mla_buffer.py").set_mla_kv_buffer_triton(a.cache, a.slots, *parts)
        return a.cache

    def vllm(a):
        pages, dtype = a.cache.view(-1, 64, a.cache.shape[2]), "fp8_ds_mla" if fp8 else "auto"
        cuda_peers.cache_operator("concat_and_cache_mla")(a.latent[:, 0], a.rope[:, 0], pages, a.slots, dtype, one)
        return a.cache

    return Workload(
        f"`{scatter.__name__}` {tokens:,} tokens",
        make,
        ours,
        {"SGLang": sglang, "vLLM CUDA": vllm},
        moved_bytes=tokens * (1152 + cache[0].nbytes),
        copy_limit=1.25,
        decode_fp8=partial(kv_copy.reference.gather_mla_fp8, slots=torch.arange(SLOTS, device="cuda")) if fp8 else None,
    )


def read_mla_fp8(queries, k):
    cache = torch.zeros(4 * SLOTS, 1, 656, dtype=torch.uint8, device="cuda")
    kv_copy.scatter_mla_fp8(cache, torch.arange(len(cache), device="cuda"), *random_rows(len(cache), 576).split(512, 1))

    def sglang(a):
        return peers.load("dequant_k_cache.py").dequantize_k_cache_paged_dsa(cache.view(FP8), a.slots)

    return Workload(
        f"`gather_mla_fp8` {queries} x {k:,} rows",
        lambda: SimpleNamespace(slots=random_slots(queries * k, len(cache))),
        lambda a, backend: kv_copy.gather_mla_fp8(cache, a.slots, backend=backend),
        {"SGLang": sglang},
        moved_bytes=queries * k * (656 + 1152),
        copy_limit=1.25,
    )


def write_format(format, tokens):
    cache = torch.zeros(SLOTS // 64, 64, FORMATS[format].row_bytes, dtype=torch.uint8, device="cuda")
    options = {"paged": True, "format": format}

    def ours(a, backend):
        kv_copy.scatter_mla_fp8(a.cache, a.slots, a.rows, None, backend=backend, **options)
        return a.cache

    def vllm(a):
        peers.vllm_v4_write(a.cache, a.slots, a.rows)
        return a.cache

    return Workload(
        f"`scatter_mla_fp8` {tokens:,} tokens, `{format}`",
        lambda: SimpleNamespace(cache=cache, slots=random_slots(tokens), rows=random_rows(tokens, 512)),
        ours,
        {"vLLM": vllm} if format in ("v4", "v41") else {},
        moved_bytes=tokens * (1024 + cache.shape[2]),
        copy_limit=1.25,
        decode_fp8=partial(kv_copy.reference.gather_mla_fp8, slots=torch.arange(SLOTS, device="cuda"), **options),
    )


def read_format(format, requests, length):
    """Whole pages, which is how vLLM's kernels read."""
    cache = torch.zeros(4 * SLOTS // 64, 64, FORMATS[format].row_bytes, dtype=torch.uint8, device="cuda")
    options, lengths = {"paged": True, "format": format}, torch.full([requests], length, device="cuda").int()
    kv_copy.scatter_mla_fp8(cache, torch.arange(4 * SLOTS, device="cuda"), random_rows(4 * SLOTS, 512), None, **options)

    def make():
        table = random_slots(requests * length // 64, len(cache)).view(requests, -1).int()
        return SimpleNamespace(table=table, slots=(table[..., None] * 64 + torch.arange(64, device="cuda")).flatten(1))

    return Workload(
        f"`gather_mla_fp8` {requests} x {length:,} rows, `{format}`",
        make,
        lambda a, backend: kv_copy.gather_mla_fp8(cache, a.slots, backend=backend, **options),
        {"vLLM": lambda a: peers.vllm_v4_read(cache, a.table, lengths)} if format in ("v4", "v41", "v41_fp4") else {},
        moved_bytes=requests * length * (1024 + cache.shape[2]),
        copy_limit=1.25,
    )


def move_format(format, count, pairs):
    shape = count, SLOTS // 1024, 64, FORMATS[format].row_bytes
    caches = list(torch.randint(256, shape, dtype=torch.uint8, device="cuda"))

    def ours(a, backend):
        kv_copy.move(a.caches, *a.slots, paged=True, format=format, disjoint=True, backend=backend)
        return a.caches

    return Workload(
        f"`move` {pairs:,} slots in {count} caches, `{format}`, disjoint",
        lambda: SimpleNamespace(caches=caches, slots=random_slots(2 * pairs, SLOTS // 16).view(2, pairs)),
        ours,
        {},
        moved_bytes=2 * count * pairs * shape[3],
        copy_limit=1.25,
    )


def move(count, pairs, row, disjoint=True):
    caches = [random_rows(SLOTS // 16, *row) for _ in range(count)]
    row_bytes, tables = caches[0][0].nbytes, {}
    tiling = {"bytes_per_tile": 128, "byte_tiles": row_bytes // 128, "num_warps": 4}  # SGLang's, for rows under 4 KB

    def make():
        src, dst = random_slots(2 * pairs, len(caches[0])).view(2, pairs)
        return SimpleNamespace(caches=caches, src=src, dst=dst)

    def ours(a, backend):
        kv_copy.move(a.caches, a.src, a.dst, disjoint=disjoint, backend=backend)
        return a.caches

    def sglang(a, piece):
        addresses = tuple(cache.data_ptr() for cache in a.caches)
        if addresses not in tables:
            tables[addresses] = torch.tensor([addresses, [row_bytes] * count], device="cuda").unbind()
        for src, dst in zip(a.src.split(piece), a.dst.split(piece), strict=True):
            copy = peers.load("cache_move.py").copy_all_layer_kv_cache_func
            copy(*tables[addresses], dst, src, len(src), 1 << (len(src) - 1).bit_length(), tiling)
        return a.caches

    def plain(a):
        for cache in a.caches:
            cache[a.dst] = cache[a.src]
        return a.caches

    contenders = {"SGLang": partial(sglang, piece=256), "torch": plain}  # its pool moves 256 slots a launch
    if disjoint and pairs > 16:  # its kernel is far better at small pieces, which only disjoint slots allow
        contenders["SGLang by 16"] = partial(sglang, piece=16)
    return Workload(
        f"`move` {pairs:,} slots in {count} caches of {' x '.join(map(str, row))}" + ", disjoint" * disjoint,
        make,
        ours,
        contenders,
        moved_bytes=2 * count * pairs * row_bytes,
        copy_limit=1.25 if disjoint else None,
    )


def workloads():
    yield write(64, 8, 128)
    yield write(64, 8, 128, inputs_in_l2=True)
    yield write(1024, 8, 128)
    yield write(16384, 8, 128)
    yield write(16384, 1, 576)
    yield write(16384, 1, 128)
    yield write(64, 1, 576, with_values=False)
    yield write(64, 1, 576, with_values=False, inputs_in_l2=True)
    yield write(16384, 1, 576, with_values=False)
    yield read(1, 2048, 576)
    yield read(32, 2048, 576)
    yield read(32, 2048, 128)
    yield write_fp8(64, 8, 128)
    yield write_fp8(16384, 8, 128)
    yield write_fp8(4096, 8, 128, per_head=True)
    yield read_fp8(16384, 8, 128)
    yield write_mla(64)
    yield write_mla(16384)
    yield write_mla(64, fp8=True)
    yield write_mla(16384, fp8=True)
    yield read_mla_fp8(1, 2048)
    yield read_mla_fp8(32, 2048)
    yield write_format("v4", 64)
    for format in (each for each in FORMATS if each != "v32"):
        yield write_format(format, 16384)
        yield read_format(format, 32, 2048)
    yield move_format("v4", 61, 1024)
    yield move(64, 16, (8, 128))
    yield move(64, 256, (8, 128))
    yield move(61, 1024, (1, 576))
    yield move(64, 256, (8, 128), disjoint=False)


def host_workloads():
    """A size is a number of tokens."""
    num_slots = 16384
    slots, other_slots = random_slots(2 * SWEEP_SIZES, num_slots).view(2, -1)
    k, v, rows = random_rows(3, SWEEP_SIZES, 8, 128)
    caches = random_rows(2, num_slots // PAGE_SIZE, PAGE_SIZE, 8, 128).unbind()
    fp8_caches, (k_scale, v_scale) = [cache.to(FP8) for cache in caches], torch.ones(2, 4, device="cuda")[:, :1]
    latent, rope, joined = (random_rows(SWEEP_SIZES, dim) for dim in (512, 64, 576))
    mla_cache, packed_cache = random_rows(num_slots, 576), torch.zeros(num_slots, 656, dtype=torch.uint8, device="cuda")
    layers = list(random_rows(64, num_slots, 8, 128))

    def scatter_kv(n, caches=caches, **scales):
        return partial(kv_copy.scatter_kv, *caches, slots[:n], k[:n], v[:n], paged=True, **scales)

    def as_vllm(function, n):
        return partial(function, k[:n], v[:n], *caches, slots[:n], "auto", k_scale, v_scale)

    def in_parts(function, cache, n):
        return partial(function, cache, slots[:n], latent[:n], rope[:n])

    def move(count, disjoint, n):
        return partial(kv_copy.move, layers[:count], slots[:n], other_slots[:n], disjoint=disjoint)

    def check(n, **backend):
        return partial(kv_copy.check_slots, slots[:n], num_slots, **backend)

    yield HostWorkload("`scatter`", lambda n: partial(kv_copy.scatter, mla_cache, slots[:n], joined[:n]))
    yield HostWorkload("`scatter_kv`", scatter_kv)
    yield HostWorkload("`scatter_kv` to fp8", partial(scatter_kv, caches=fp8_caches, k_scale=k_scale, v_scale=v_scale))
    yield HostWorkload(
        "`compat.reshape_and_cache_flash`",
        partial(as_vllm, kv_copy.compat.reshape_and_cache_flash),
        {"vLLM": as_vllm(vllm_store(), 64)},
    )
    yield HostWorkload("`scatter_mla`", partial(in_parts, kv_copy.scatter_mla, mla_cache))
    yield HostWorkload("`scatter_mla_fp8`", partial(in_parts, kv_copy.scatter_mla_fp8, packed_cache))
    yield HostWorkload("`gather`", lambda n: partial(kv_copy.gather, caches[0], slots[:n], paged=True, out=rows[:n]))
    yield HostWorkload(
        "`gather_mla_fp8`", lambda n: partial(kv_copy.gather_mla_fp8, packed_cache, slots[:n], out=joined[:n])
    )
    yield HostWorkload("`move`, 2 caches", partial(move, 2, False), limit=TWO_LAUNCHES)
    yield HostWorkload("`move`, 2 caches, disjoint", partial(move, 2, True))
    yield HostWorkload("`move`, 64 caches, disjoint", partial(move, 64, True), limit=4)
    yield HostWorkload("`check_slots`, with its wait", check, {"torch": check(64, backend="torch")}, limit=None)
