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


def workspace(place, requests):
    ids, starts = (place(torch.tensor(each, dtype=torch.int32)) for each in (requests, [900, 1000]))
    return {"HAS_PREFILL_WORKSPACE": True, "prefill_workspace_request_ids": ids, "prefill_workspace_starts": starts}


@pytest.mark.parametrize(
    ("requests", "expected"),
    [
        ([1, -1], [[-1, 1000, 1064, 1001], SLOTS[1]]),  # 64 has no page, and needs none
        ([-1, 0, 1], [SLOTS[0], [965, -1, -1, 900]]),  # 128 is past the table
        ([2, -1], [[-1] * 4, SLOTS[1]]),
    ],
)
def test_prefill_workspace(requests, expected, batch, place):
    options = workspace(place, requests)
    assert convert(**batch, **options).tolist() == expected
    slots, counts = convert(**batch, **options, return_valid_counts=True)
    for row, count, plain in zip(slots.tolist(), counts.tolist(), expected, strict=True):
        assert row == [slot for slot in plain if slot >= 0] + [-1] * (4 - count)
    assert convert(**batch, **options | {"HAS_PREFILL_WORKSPACE": False}).tolist() == SLOTS


def test_prefill_workspace_in_place_on_wide_rows(batch, place):
    positions = torch.randint(-9, 140, (2, 300), dtype=torch.int32)
    out = batch["token_indices"] = place(positions)
    convert(**batch, **workspace(place, [1, 0]), out=out)
    expected = torch.where((positions >= 0) & (positions < 128), positions + torch.tensor([[1000], [900]]), -1)
    assert out.tolist() == expected.tolist()


@pytest.mark.parametrize("name", ["prefill_workspace_request_ids", "prefill_workspace_starts"])
@pytest.mark.parametrize("value", [None, torch.zeros(2)], ids=["missing", "float"])
def test_a_workspace_needs_both_its_tensors(name, value, batch, place):
    with pytest.raises(TypeError, match=f"^{name} must be"):
        convert(**batch, **workspace(place, [0, 1]) | {name: value})


def test_one_rank_owns_every_position_at_any_interleave(batch):
    assert convert(**batch, cp_kv_cache_interleave_size=4, prefill_workspace_rank_stride=8).tolist() == SLOTS


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("prefill_workspace_rank_stride", -8),
        ("dcp_size", 2),
        ("dcp_rank", 1),
        ("cp_kv_cache_interleave_size", 0),
        ("BLOCK_SIZE", 0),
    ],
)
def test_what_cannot_be_honoured_is_refused(name, value, batch):
    with pytest.raises(ValueError, match=f"{name} must be"):
        convert(**batch, **{name: value})


def test_traces(batch, trace, place):
    compiled = trace(convert)
    assert compiled(**batch).tolist() == SLOTS
    assert compiled(**batch, return_valid_counts=True)[0].tolist() == COMPACTED
    assert compiled(**batch, **workspace(place, [1, -1])).tolist() == [[-1, 1000, 1064, 1001], SLOTS[1]]
