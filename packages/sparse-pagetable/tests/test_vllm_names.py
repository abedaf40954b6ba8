import pytest
import torch

from sparse_pagetable.compat import triton_convert_req_index_to_global_index as convert

SLOTS = [[-1, 448, -1, 449], [129, -1, -1, 320]]
COMPACTED = [[448, 449, -1, -1], [129, 320, -1, -1]]


@pytest.fixture
def batch(place):
    values = {"req_id": [1, 0], "block_table": [[5, 2], [7, -1]], "token_indices": [[-1, 0, 64, 1], [65, 128, -1, 0]]}
    return {name: place(torch.tensor(value, dtype=torch.int32)) for name, value in values.items()}


def test_slots(batch):
    assert convert(**batch).tolist() == SLOTS
    assert convert(*batch.values(), 64, 100, 4, 128).tolist() == [[-1, 700, -1, 701], [201, -1, -1, 500]]
    out = batch["token_indices"]
    assert convert(**batch, out=out) is out
    assert out.tolist() == SLOTS


@pytest.mark.parametrize("given", [(), ("out",), ("valid_counts_out",), ("out", "valid_counts_out")], ids=str)
def test_counts(given, batch, place):
    outs = {"out": place(torch.zeros(2, 4).int()), "valid_counts_out": place(torch.zeros(2).int())}
    results = convert(**batch, return_valid_counts=True, **{name: outs[name] for name in given})
    assert [result.tolist() for result in results] == [COMPACTED, [2, 2]]
    assert [result is out for result, out in zip(results, outs.values(), strict=True)] == [n in given for n in outs]


def test_counts_of_rows_wider_than_a_tile(batch, place):
    batch["token_indices"] = place(torch.randint(-9, 140, (2, 2051), dtype=torch.int32))
    slots, counts = convert(**batch, return_valid_counts=True)
    for row, count, plain in zip(slots.tolist(), counts.tolist(), convert(**batch).tolist(), strict=True):
        assert row == [slot for slot in plain if slot >= 0] + [-1] * (2051 - count)


@pytest.mark.parametrize(
    ("mapping", "rows"), [([1, 0], [[-1, 320, 128, 321], [-1, -1, -1, 448]]), ([-1], [[-1] * 4] * 2)]
)
def test_idx_mapping(mapping, rows, batch, place):
    assert convert(**batch, idx_mapping=place(torch.tensor(mapping, dtype=torch.int32))).tolist() == rows


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HAS_PREFILL_WORKSPACE", True),
        ("prefill_workspace_request_ids", torch.zeros(2)),
        ("prefill_workspace_starts", torch.zeros(2)),
        ("prefill_workspace_rank_stride", 8),
        ("dcp_size", 2),
        ("dcp_rank", 1),
        ("cp_kv_cache_interleave_size", 4),
        ("BLOCK_SIZE", 0),
    ],
)
def test_what_cannot_be_honoured_is_refused(name, value, batch):
    with pytest.raises(ValueError, match=f"{name} must be"):
        convert(**batch, **{name: value})


def test_traces(batch, trace):
    compiled = trace(convert)
    assert compiled(**batch).tolist() == SLOTS
    assert compiled(**batch, return_valid_counts=True)[0].tolist() == COMPACTED
