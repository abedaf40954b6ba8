import pytest
import torch

from sparse_pagetable import compat


@pytest.fixture(params=["", "_fast", "_ref"])
def decode(request):
    return getattr(compat, f"transform_index_page_table_decode{request.param}")


@pytest.fixture(params=["", "_fast", "_ref"])
def prefill(request):
    return getattr(compat, f"transform_index_page_table_prefill{request.param}")


@pytest.fixture
def table(place):
    return place(torch.tensor([[10, 11], [20, 21], [30, 31]], dtype=torch.int32))


def test_decode(decode, table, place):
    indices, result = place(torch.tensor([[1], [-1], [2]])), place(torch.zeros(3, 1, dtype=torch.int32))
    assert decode(page_table=table, topk_indices=indices, result=result, page_size=1) is result
    assert result.tolist() == [[11], [-1], [-1]]
    assert decode(table, indices, None, 2).tolist() == [[21], [-1], [62]]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [11, 11, 21, -1]),
        ({"output_num_tokens": 6}, [11, 11, 21, -1, -1, -1]),
        ({"page_table_is_expanded": True}, [11, 21, 31, -1]),
    ],
)
@pytest.mark.parametrize("give_totals", [False, True])
def test_prefill(prefill, options, expected, give_totals, table, place):
    indices = place(torch.ones(4, 1, dtype=torch.int32))
    totals = place(torch.tensor([0, 2, 3])) if give_totals else None
    slots = prefill(page_table=table, topk_indices=indices, extend_lens_cpu=[2, 1], cu_seqlens_q=totals, **options)
    assert (slots.dtype, slots.flatten().tolist()) == (torch.int32, expected)


@pytest.mark.parametrize(
    ("lengths", "output_num_tokens", "message"),
    [([2, 1], None, "must sum to at most"), ([3, -1], None, "at least 0"), ([2], 1, "output_num_tokens must be")],
)
def test_prefill_refusals(prefill, lengths, output_num_tokens, message, table):
    with pytest.raises(ValueError, match=message):
        prefill(table, table[:2], lengths, 1, output_num_tokens)


@pytest.mark.gpu
@pytest.mark.allocator
def test_prefill_replays_in_a_graph_with_new_totals(table, place):
    indices, totals = place(torch.ones(3, 1, dtype=torch.int32)), place(torch.tensor([0, 2, 3]))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        slots = compat.transform_index_page_table_prefill(table, indices, [2, 1], 1, 4, cu_seqlens_q=totals)
    totals[1] = 1
    graph.replay()
    assert slots.flatten().tolist() == [11, 21, 21, -1]


def test_an_expanded_table_follows_the_totals_on_the_device(prefill, table, place):
    indices, totals = place(torch.ones(3, 1, dtype=torch.int32)), place(torch.tensor([0, 1, 2]))
    assert prefill(table, indices, [2, 1], 1, None, True, totals).flatten().tolist() == [11, 21, -1]


def test_refusals_use_sglangs_names(table):
    with pytest.raises(TypeError, match="result must be"):
        compat.transform_index_page_table_decode(table, table, table.long())
    with pytest.raises(TypeError, match="extend_lens_cpu must be a list"):
        compat.transform_index_page_table_prefill(table, table, iter([3]))
    with pytest.raises(TypeError, match="cu_seqlens_q must be"):
        compat.transform_index_page_table_prefill(table, table, [3], 1, None, True, [0, 3])


def test_traces(table, trace):
    def both(table, indices, totals):
        prefilled = compat.transform_index_page_table_prefill(table, indices, [2, 1], 1, 4, cu_seqlens_q=totals)
        return torch.cat([compat.transform_index_page_table_decode(table, indices), prefilled])

    slots = trace(both)(table.clone(), table.new_ones(3, 1), table.new_tensor([0, 2, 3]))
    assert slots.flatten().tolist() == [11, 21, 31, 11, 11, 21, -1]
