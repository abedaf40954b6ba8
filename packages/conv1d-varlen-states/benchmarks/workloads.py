"""bf16 states of sequences of 8 to 16 tokens."""

from types import SimpleNamespace

import torch

import conv1d_varlen_states
from benchkit import peers
from benchkit.workload import Workload


def last_states(sequences, dim, state_len, **options):
    def make():
        lengths = torch.randint(8, 17, (sequences,), device="cuda")
        x = torch.randn(16 * sequences, dim, dtype=torch.bfloat16, device="cuda")
        return SimpleNamespace(x=x, cu_seqlens=torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int())

    def causal_conv1d(a):
        return peers.load("causal_conv1d_varlen.py").causal_conv1d_varlen_states(a.x, a.cu_seqlens, state_len)

    def fla(a):
        return peers.load("causal_conv1d/ops.py").causal_conv1d_update_states(a.x, state_len, cu_seqlens=a.cu_seqlens)

    return Workload(
        f"`last_states` {sequences:,} x {dim:,} x {state_len}",
        make,
        lambda a, backend: conv1d_varlen_states.last_states(a.x, a.cu_seqlens, state_len, backend=backend),
        {"causal-conv1d": causal_conv1d, "FLA": fla},
        moved_bytes=sequences * dim * state_len * 4,
        **options,
    )


def workloads():
    yield last_states(8, 8192, 3, host_time=True)
    yield last_states(256, 8192, 3)
    yield last_states(1024, 1536, 3)
    yield last_states(1024, 12288, 4)
