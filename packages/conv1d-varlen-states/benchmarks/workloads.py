"""bf16 sequences, of 8 to 16 tokens unless the name says, and pools with their slots in random order."""

from functools import cache, partial
from itertools import product
from types import SimpleNamespace

import torch

import conv1d_varlen_states
from benchkit import cuda_peers, peers
from benchkit.workload import SWEEP_SIZES, HostWorkload, Workload, within
from conv1d_varlen_states import compat

DRAFTS = 4
FASTER = 1.0


def random_values(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def random_tokens(tokens, dim, along_tokens=False):
    return random_values(dim, tokens).T if along_tokens else random_values(tokens, dim)


def tokens_name(along_tokens):
    return ", tokens contiguous" if along_tokens else ""


def running_totals(lengths):
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()


def short_sequences(sequences, dim, along_tokens=False):
    lengths = torch.randint(8, 17, (sequences,), device="cuda")
    return {"x": random_tokens(16 * sequences, dim, along_tokens), "cu_seqlens": running_totals(lengths)}


def pool_and_slots(sequences, dim, state_len, dim_last):
    """Slot 0 is left out, since vLLM reserves it."""
    pool = random_values(sequences + 1, state_len, dim).mT if dim_last else random_values(sequences + 1, dim, state_len)
    return {"pool": pool, "slots": torch.randperm(sequences, dtype=torch.int32, device="cuda") + 1}


def pool_name(dim_last):
    return "" if dim_last else ", state contiguous"


def last_states(sequences, dim, state_len, along_tokens=False):
    def causal_conv1d(a):
        return peers.load("causal_conv1d_varlen.py").causal_conv1d_varlen_states(a.x, a.cu_seqlens, state_len)

    def fla(a):
        return peers.load("causal_conv1d/ops.py").causal_conv1d_update_states(a.x, state_len, cu_seqlens=a.cu_seqlens)

    return Workload(
        f"`last_states` {sequences:,} x {dim:,} x {state_len}{tokens_name(along_tokens)}",
        lambda: SimpleNamespace(**short_sequences(sequences, dim, along_tokens)),
        lambda a, backend: conv1d_varlen_states.last_states(a.x, a.cu_seqlens, state_len, backend=backend),
        {"causal-conv1d": causal_conv1d, "FLA": fla},
        moved_bytes=sequences * dim * state_len * 4,
        speedups={"causal-conv1d": FASTER} if along_tokens else {},
    )


def update_states(sequences, dim, state_len, dim_last=True):
    def ours(a, backend):
        conv1d_varlen_states.update_states(a.pool, a.slots, a.x, a.cu_seqlens, has_initial_state=False, backend=backend)
        return a.pool

    def causal_conv1d(a):
        a.pool[a.slots] = peers.load("causal_conv1d_varlen.py").causal_conv1d_varlen_states(
            a.x, a.cu_seqlens, state_len
        )
        return a.pool

    return Workload(
        f"`update_states` {sequences:,} x {dim:,} x {state_len}{pool_name(dim_last)}",
        lambda: SimpleNamespace(
            **short_sequences(sequences, dim), **pool_and_slots(sequences, dim, state_len, dim_last)
        ),
        ours,
        {"causal-conv1d and torch": causal_conv1d},
        moved_bytes=sequences * dim * state_len * 4,
        copy_limit=1.25,
    )


def vllm_metadata(lengths):
    """Which sequence and which 8 of its tokens each of vLLM's programs takes. Without this it synchronises."""
    chunks = [(sequence, chunk) for sequence, length in enumerate(lengths) for chunk in range(-(-length // 8))]
    sequence, chunk = torch.tensor(chunks, dtype=torch.int32, device="cuda").T.contiguous()
    pointers = {"batch_ptr": sequence, "token_chunk_offset_ptr": chunk}
    unused = dict.fromkeys(["mlist", "mlist_len", "offsetlist"])
    return SimpleNamespace(nums_dict={8: {"tot": len(chunks), **unused, **pointers}}, **pointers)


def convolve(name, lengths, dim, dim_last=True, along_tokens=False, **targets):
    sequences, tokens, metadata = len(lengths), sum(lengths), vllm_metadata(lengths)
    weight, bias, continued = random_values(dim, 4) / 2, random_values(dim), torch.ones(sequences, device="cuda").bool()
    cu_seqlens = running_totals(torch.tensor(lengths, device="cuda"))

    def make():
        x = random_tokens(tokens, dim, along_tokens)
        return SimpleNamespace(x=x, out=torch.empty_like(x), **pool_and_slots(sequences, dim, 3, dim_last))

    def ours(a, backend):
        options = {"has_initial_state": continued, "activation": "silu", "out": a.out, "backend": backend}
        return conv1d_varlen_states.causal_conv1d(a.pool, a.slots, a.x, cu_seqlens, weight, bias, **options), a.pool

    def vllm(a):
        module = peers.load("mamba/ops/causal_conv1d.py")
        if tokens == sequences:
            return module.causal_conv1d_update(a.x, a.pool, weight, bias, "silu", a.slots, out=a.out), a.pool
        arguments = a.x.T, weight, bias, a.pool, cu_seqlens, a.slots, continued, "silu"
        return module.causal_conv1d_fn(*arguments, metadata=metadata).T, a.pool

    return Workload(
        f"`causal_conv1d` {name} x {dim:,}{pool_name(dim_last)}{tokens_name(along_tokens)}",
        make,
        ours,
        {"vLLM": vllm},
        moved_bytes=(tokens + 3 * sequences) * dim * 4,
        tolerance=0.05,  # vLLM rounds each product to bf16
        **targets,
    )


def vllm_update():
    return peers.load("mamba/ops/causal_conv1d.py").causal_conv1d_update


def sglang_update():
    return peers.load("causal_conv1d_triton.py").causal_conv1d_update


def drafts(sequences, dim, dim_last=True):
    """Each sequence rolls back to a random one of its last drafts, and brings new ones."""
    weight, bias = random_values(dim, 4) / 2, random_values(dim)
    accepted = torch.randint(1, DRAFTS + 1, (sequences,), dtype=torch.int32, device="cuda")
    cu_seqlens = running_totals(torch.full_like(accepted, DRAFTS))

    def make():
        x, out = random_values(2, sequences * DRAFTS, dim)
        return SimpleNamespace(x=x, out=out, **pool_and_slots(sequences, dim, 2 + DRAFTS, dim_last))

    def ours(a, backend):
        options = {"has_initial_state": True, "accepted": accepted, "activation": "silu", "backend": backend}
        return conv1d_varlen_states.causal_conv1d(a.pool, a.slots, a.x, cu_seqlens, weight, bias, **options), a.pool

    def vllm(a):
        return vllm_update()(
            a.x, a.pool, weight, bias, "silu", a.slots, accepted, cu_seqlens, DRAFTS, out=a.out
        ), a.pool

    def sglang(a):
        out = sglang_update()(a.x.view(-1, DRAFTS, dim).mT, a.pool, weight, bias, "silu", None, a.slots, accepted)
        return out.mT.flatten(0, 1), a.pool

    return Workload(
        f"`causal_conv1d` {sequences} x {DRAFTS} drafts x {dim:,}{pool_name(dim_last)}",
        make,
        ours,
        {"vLLM": vllm, "SGLang": sglang},
        moved_bytes=sequences * (2 * DRAFTS + 3 + 2 + DRAFTS) * dim * 2,
        speedups={"vLLM": FASTER, "SGLang": FASTER},
        tolerance=0.05,
    )


def sglang_drafts(sequences, dim, tree):
    """SGLang's own way to verify drafts, which keeps the state after each of them."""
    weight, bias = random_values(dim, 4) / 2, random_values(dim)
    links = torch.tensor([[1, 3, -1, -1], [-1, 2, -1, -1], [0] * 4], dtype=torch.int32, device="cuda")
    links = [each.repeat(sequences, 1) for each in links] if tree else []

    def make():
        x, windows = random_values(sequences, DRAFTS, dim).mT, random_values(sequences + 1, DRAFTS, dim, 3)
        return SimpleNamespace(x=x, windows=windows, **pool_and_slots(sequences, dim, 3, dim_last=False))

    def call(update, a):
        out = update(a.x, a.pool, weight, bias, "silu", None, a.slots, None, a.windows, a.slots, *links)
        return out, a.pool, a.windows

    def ours(a, backend):
        if backend == "triton":
            return call(compat.sglang.causal_conv1d_update, a)
        return call(sglang_update(), a)  # a drop-in has no back end to choose, so its project's result stands in

    return Workload(
        f"SGLang's `causal_conv1d_update` {sequences} x {DRAFTS} drafts x {dim:,}, windows{', tree' * tree}",
        make,
        ours,
        {"SGLang": lambda a: call(sglang_update(), a)},
        moved_bytes=sequences * (5 * DRAFTS + 6) * dim * 2,
        data_movement=False,
        speedups={"SGLang": FASTER},
        tolerance=0.05,
        operation="SGLang's `causal_conv1d_update`",
    )


def train(name, lengths, dim, along_tokens=False, backward=False):
    tokens, weight, bias = sum(lengths), random_values(dim, 4) / 2, random_values(dim)
    cu_seqlens = running_totals(torch.tensor(lengths, device="cuda"))
    chunks = [(sequence, chunk) for sequence, length in enumerate(lengths) for chunk in range(-(-length // 64))]
    for_fla = {"activation": "silu", "cu_seqlens": cu_seqlens, "chunk_indices": cu_seqlens.new_tensor(chunks)}
    seq_idx = torch.repeat_interleave(cu_seqlens.diff()).int()[None]

    def differentiated(convolve, a):
        inputs = [each.detach().requires_grad_(backward) for each in (a.x, weight, bias)]
        out = convolve(*inputs)
        return (*torch.autograd.grad(out, inputs, a.grad), out.detach()) if backward else out

    def ours(a, backend):
        options = {"activation": "silu", "backend": backend}
        return differentiated(lambda x, *rest: conv1d_varlen_states.varlen_conv1d(x, cu_seqlens, *rest, **options), a)

    @cache
    def untuned_fla():
        """It would otherwise keep the tiles that it chose for another layout or length."""
        module = peers.load("causal_conv1d/ops.py")
        for kernel in (module.causal_conv1d_fwd_kernel, module.causal_conv1d_bwd_kernel):
            kernel.fn.cache.clear()
        return module

    def fla(a):
        module = untuned_fla()
        out = module.causal_conv1d_fwd(a.x[None], weight, bias, None, **for_fla)[0][0]
        if not backward:
            return out
        x_grad, *others = module.causal_conv1d_bwd(a.x[None], a.grad[None], None, weight, bias, **for_fla)
        return x_grad[0], *others[:2], out

    def causal_conv1d(x, weight, bias):
        convolve = partial(cuda_peers.causal_conv1d().causal_conv1d_fn, weight=weight, bias=bias, activation="silu")
        if along_tokens:  # it takes no `seq_idx` then, only a batch of equal lengths
            return convolve(x.T.unflatten(1, (len(lengths), -1)).transpose(0, 1)).transpose(0, 1).flatten(1).T
        return convolve(x.T[None], seq_idx=seq_idx)[0].T

    can_batch = not along_tokens or len(set(lengths)) == 1
    return Workload(
        f"`varlen_conv1d`{' and backward' * backward} {name} x {dim:,}{tokens_name(along_tokens)}",
        lambda: SimpleNamespace(**{each: random_tokens(tokens, dim, along_tokens) for each in ("x", "grad")}),
        ours,
        {"FLA": fla} | ({"causal-conv1d": partial(differentiated, causal_conv1d)} if can_batch else {}),
        moved_bytes=tokens * dim * (10 if backward else 4),
        copy_limit=1.4 if backward else 1.12,
        speedups={"FLA": FASTER},
        agree=lambda a, results, expected: all(
            within(0.01)(a, [result], [wanted]) for result, wanted in zip(results, expected, strict=True)
        ),
        operation="`varlen_conv1d`" + " and backward" * backward,
    )


def workloads():
    yield last_states(8, 8192, 3)
    yield last_states(256, 8192, 3)
    yield last_states(256, 8192, 3, along_tokens=True)
    yield last_states(1024, 1536, 3)
    yield last_states(1024, 12288, 4)
    yield update_states(256, 8192, 3)
    yield update_states(256, 8192, 3, dim_last=False)
    yield update_states(1024, 12288, 4, dim_last=False)
    yield convolve("16 x 1,024 tokens", [1024] * 16, 8192, speedups={"vLLM": 1.4})
    yield convolve("16 x 1,024 tokens", [1024] * 16, 8192, dim_last=False, speedups={"vLLM": 1.4})
    yield convolve("16 x 1,024 tokens", [1024] * 16, 8192, along_tokens=True, speedups={"vLLM": 1.4})
    yield convolve("1 x 512 tokens", [512], 8192)
    yield convolve("128 x 1 and 2 x 1,000 tokens", [1] * 128 + [1000] * 2, 8192)
    yield convolve("8 x 1 token", [1] * 8, 8192)
    yield convolve("256 x 1 token", [1] * 256, 8192)
    yield convolve("256 x 1 token", [1] * 256, 8192, dim_last=False)
    for sequences, dim_last in product((8, 128), (True, False)):
        yield drafts(sequences, 8192, dim_last)
    for sequences, tree in product((8, 128), (False, True)):
        yield sglang_drafts(sequences, 8192, tree)
    uneven = torch.randint(16, 512, (32,), generator=torch.Generator().manual_seed(0)).tolist()
    for backward, along_tokens in product((False, True), repeat=2):
        yield train("16 x 1,024 tokens", [1024] * 16, 8192, along_tokens, backward)
        yield train(f"{sum(uneven):,} tokens in 32 sequences", uneven, 4096, along_tokens, backward)
        yield train("1 x 1,024 tokens", [1024], 4096, along_tokens, backward)


def host_workloads():
    """A size is a number of sequences, each of one token."""
    (x, out), weight, bias = random_values(2, SWEEP_SIZES, 8192), random_values(8192, 4), random_values(8192)
    pool, slots = pool_and_slots(SWEEP_SIZES, 8192, 3, dim_last=True).values()
    cu_seqlens = torch.arange(SWEEP_SIZES + 1, dtype=torch.int32, device="cuda")
    continued, package = torch.ones(SWEEP_SIZES, dtype=torch.bool, device="cuda"), conv1d_varlen_states

    def pooled(function, n, *others, **options):
        batch = pool, slots[:n], x[:n], cu_seqlens[: n + 1]
        return partial(function, *batch, *others, has_initial_state=continued[:n], **options)

    vllm = vllm_update()
    yield HostWorkload(
        "`last_states`", lambda n: partial(package.last_states, x[:n], cu_seqlens[: n + 1], 3, out=pool[:n]), size=8
    )
    yield HostWorkload("`update_states`", partial(pooled, package.update_states), size=8)
    yield HostWorkload(
        "`causal_conv1d`",
        lambda n: pooled(package.causal_conv1d, n, weight, bias, activation="silu", out=out[:n]),
        {"vLLM": partial(vllm, x[:8], pool, weight, bias, "silu", slots[:8], out=out[:8])},
        size=8,
    )
    yield HostWorkload(
        "vLLM's `causal_conv1d_update`",
        lambda n: partial(compat.vllm.causal_conv1d_update, x[:n], pool, weight, bias, "silu", slots[:n], out=out[:n]),
        {"vLLM": partial(vllm, x[:8], pool, weight, bias, "silu", slots[:8], out=out[:8])},
        size=8,
    )
    yield HostWorkload(
        "`varlen_conv1d`",
        lambda n: partial(package.varlen_conv1d, x[:n], cu_seqlens[: n + 1], weight, bias, activation="silu"),
        size=8,
        limit=None,  # it allocates its result
    )
