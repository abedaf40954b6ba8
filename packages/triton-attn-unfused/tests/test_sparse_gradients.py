"""Gradients through `sparse_attention`, against float64."""

import pytest
import torch

import triton_attn_unfused as attn
from testkit.buffers import LAYOUTS, spread_past_int32
from testkit.examples import core_cases, hostile_indices
from testkit.gradients import TOLERANCE, assert_near, gradients
from testkit.sparse_attention import exact, formatted_cache, half_nan, padded_slots
from triton_attn_unfused._runtime.row_formats import FORMATS


@pytest.fixture
def leaves(place):
    return lambda *tensors: [place(each).requires_grad_() for each in tensors]


@pytest.mark.parametrize("dtype", core_cases(TOLERANCE, torch.float16), ids=str)
@pytest.mark.parametrize(("heads", "kv_heads", "dim", "v_dim"), [(6, 2, 24, 70), (40, 1, 128, 64)])
def test_repeats_padding_and_sinks(heads, kv_heads, dim, v_dim, dtype, backend, leaves, place):
    caches = (half_nan(20, kv_heads, width, dtype=dtype) for width in (dim, v_dim))
    *tensors, sinks = given = leaves(torch.randn(4, heads, dim).to(dtype), *caches, torch.randn(heads))
    slots = place(padded_slots(4, 70 if heads == 6 else 20, 20))
    found = gradients(attn.sparse_attention(*tensors, slots, scale=0.2, sinks=sinks, backend=backend), given)
    assert_near(found, gradients(exact(*tensors, slots, 0.2, sinks)[:2], given))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_a_query_with_only_hostile_slots_passes_nothing_back(dtype, backend, leaves, place):
    q, cache = given = leaves(torch.randn(1, 2, 8), torch.randn(5, 8))
    out, lse = attn.sparse_attention(
        q, cache, cache, place(torch.tensor([hostile_indices(5, dtype)], dtype=dtype)), backend=backend
    )
    assert not any(grad.any() for grad in gradients([out, lse], given))


@pytest.mark.parametrize("heads", [3, pytest.param(64, marks=pytest.mark.gpu)])
def test_latents_whose_first_values_are_the_values(heads, backend, leaves, place):
    q, cache = given = leaves(torch.randn(3, heads, 576).bfloat16(), half_nan(30, 1, 576, dtype=torch.bfloat16))
    arguments = q, cache, cache[..., :512], place(padded_slots(3, 3 * heads, 30))
    found = gradients(attn.sparse_attention(*arguments, backend=backend)[:1], given)
    assert_near(found, gradients(exact(*arguments)[:1], given))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pages_counts_slots_for_each_head_and_an_extra_cache(layout, backend, place):
    shapes = (2, 4, 80), (3, 4, 2, 80), (3, 4, 2, 64), (2, 3, 2, 80)
    q, k, v, extra = given = [place(torch.randn(shape), layout).requires_grad_() for shape in shapes]
    slots, extra_slots = (place(torch.randint(count, (2, 2, 5)), layout) for count in (12, 6))
    counts = {"counts": place(torch.tensor([3, 9]), layout), "extra_counts": place(torch.tensor([5, 1]), layout)}
    results = attn.sparse_attention(
        q, k, v, slots, paged=True, extra_cache=extra, extra_slots=extra_slots, **counts, backend=backend
    )

    keys, values = (torch.cat([x.flatten(0, 1), extra.flatten(0, 1)[..., : x.shape[3]]]) for x in (k, v))
    joined = torch.cat([slots, extra_slots + 12], 2)
    joined[0, :, 3:5] = joined[1, :, 6:] = -1
    by_head = [exact(q[:, 2 * h : 2 * h + 2], keys[:, h, None], values[:, h, None], joined[:, h]) for h in range(2)]
    assert_near(
        gradients(results, given), gradients([torch.cat(each, 1) for each in zip(*by_head, strict=True)][:2], given)
    )


@pytest.mark.parametrize("format", FORMATS)
def test_q_through_a_row_format(format, backend, leaves, place):
    (cache, keys), slots = map(place, formatted_cache(format, 3, 4)), place(padded_slots(1, 9, 12))
    (q,) = leaves(torch.randn(1, 2, keys.shape[2]).bfloat16() / 4)
    results = attn.sparse_attention(q, cache, cache, slots, paged=True, format=format, backend=backend)
    assert_near(gradients(results, [q]), gradients(exact(q, keys, keys[..., :512], slots)[:2], [q]))


def test_two_formats_whose_groups_differ(backend, leaves, place):
    (cache, keys), (extra, extra_keys) = (map(place, formatted_cache(format, 3, 4)) for format in ("v32", "v4"))
    (q,), slots, keys = (
        leaves(torch.randn(1, 2, 512).bfloat16() / 4),
        place(padded_slots(1, 9, 12)),
        torch.cat([keys[..., :512], extra_keys]),
    )
    results = attn.sparse_attention(
        q, cache, cache, slots, paged=True, extra_cache=extra, extra_slots=slots, extra_format="v4", backend=backend
    )
    joined = torch.cat([slots, slots + 12], 1).masked_fill(((slots < 0) | (slots >= 12)).repeat(1, 2), -1)
    expected = exact(q, keys, keys, joined)[:2]
    assert_near([results[0], *gradients(results, [q])], [expected[0].to(q), *gradients(expected, [q])])


def test_q_through_scaled_fp8(backend, leaves, place):
    (k, v), k_scale = place(torch.randn(2, 9, 2, 16).to(torch.float8_e4m3fn)), place(torch.tensor([0.5, 2]))
    (q,), slots = leaves(torch.randn(3, 4, 16).half()), place(padded_slots(3, 9, 9))
    out, _ = attn.sparse_attention(q, k, v, slots, k_scale=k_scale, v_scale=3.0, backend=backend)
    assert_near(gradients([out], [q]), gradients(exact(q, k.float() * k_scale[:, None], v.float() * 3, slots)[:1], [q]))


@pytest.mark.parametrize("index", range(4), ids=["q", "k", "v", "sinks"])
def test_one_input_alone(index, backend, place):
    *tensors, sinks = given = [place(torch.randn(shape)) for shape in [(2, 2, 8), (5, 1, 8), (5, 1, 8), (2,)]]
    slots, wanted = place(torch.randint(5, (2, 3))), [given[index].requires_grad_()]
    results = attn.sparse_attention(*tensors, slots, sinks=sinks, backend=backend)
    found = gradients([each.mul_(2) for each in results], wanted)  # in place, as an ablation would
    assert_near(found, gradients([2 * each for each in exact(*tensors, slots, sinks=sinks)[:2]], wanted))


@pytest.mark.parametrize(
    ("queries", "heads", "k", "num_slots"), [(0, 2, 3, 4), (2, 0, 3, 4), (2, 2, 0, 4), (2, 2, 3, 0)]
)
def test_empty_inputs(queries, heads, k, num_slots, backend, leaves, place):
    q, cache = given = leaves(torch.randn(queries, heads, 8), torch.randn(num_slots, 1, 8))
    out, _ = attn.sparse_attention(q, cache, cache, place(torch.zeros(queries, k).int()), backend=backend)
    assert_near(gradients([out], given), [torch.zeros_like(each) for each in given])


@pytest.mark.large
def test_offsets_past_int32(device):
    tensors = [*torch.randn(4, 3, 3, 8), torch.randn(3, 3), torch.randint(3, (3, 3, 3))]

    def run(q, k, v, out_grad, lse_grad, slots, backend):
        leaves = [each.detach().requires_grad_() for each in (q, k, v)]
        results = attn.sparse_attention(*leaves, slots, backend=backend)
        return [each.cpu() for each in torch.autograd.grad(results, leaves, (out_grad, lse_grad))]

    expected = run(*tensors, "torch")
    for index, tensor in enumerate(tensors):
        for axis in range(tensor.ndim):
            given = [each.to(device) for each in tensors]
            given[index] = spread_past_int32(tensor, axis, device)
            assert_near(run(*given, "triton"), expected)
            del given
            torch.cuda.empty_cache()


@pytest.mark.parametrize("case", ["fp8 cache", "scale", "inference mode", "out"])
def test_where_there_is_no_gradient_the_call_works_and_backward_raises(case, backend, device):
    q, slots = torch.ones(1, 2, 8, device=device, requires_grad=True), torch.zeros(1, 3, device=device).int()
    with torch.inference_mode(case == "inference mode"):
        cache = torch.ones(4, 8, device=device).to(torch.float8_e4m3fn).requires_grad_(case == "fp8 cache")
    scale, out = (
        torch.ones(1, device=device, requires_grad=case == "scale"),
        torch.empty_like(q) if case == "out" else None,
    )
    _, lse = attn.sparse_attention(q, cache, cache, slots, k_scale=scale, v_scale=1.0, out=out, backend=backend)
    with pytest.raises(RuntimeError, match="cannot give this gradient"):
        lse.sum().backward()


def test_the_reference_has_no_gradient_and_names_the_function_that_has(device):
    q, slots = torch.ones(1, 2, 8, device=device, requires_grad=True), torch.zeros(1, 3, device=device).int()
    out, _ = attn.reference.sparse_attention(q, q[0], q[0], slots)
    with pytest.raises(RuntimeError, match=r"^a call to .* call triton_attn_unfused.sparse_attention, not its ref"):
        out.sum().backward()


@pytest.mark.core
def test_torch_compile(trace, place):
    def call(x, slots):
        return attn.sparse_attention(x, x, x[..., :4], slots, sinks=x[0, :, 0])

    compiled = trace(call)
    for queries in (5, 7):
        x, slots = (
            place(torch.randn(queries, 2, 8)).clone().requires_grad_(),
            place(torch.randint(5, (queries, 3))).clone(),
        )
        with torch.inference_mode():
            slots = slots.clone()
        with torch._dynamo.config.patch(error_on_recompile=queries > 5):
            assert_near(gradients(compiled(x, slots), [x]), gradients(call(x, slots), [x]))


def test_compiled_with_a_cache_from_inference_mode_the_call_works(trace, device):
    with torch.inference_mode():
        cache, slots = torch.ones(4, 8, device=device), torch.zeros(2, 3, device=device).int()
    out, _ = trace(attn.sparse_attention)(torch.ones(2, 2, 8, device=device, requires_grad=True), cache, cache, slots)
    assert (out == 1).all()
    with pytest.raises(RuntimeError, match="every cache must require grad"):
        out.sum().backward()


def test_a_layer_trains_to_the_loss_of_its_twin_with_a_dense_mask(backend, device):
    tokens, heads, dim = 6, 2, 8
    x, target = torch.randn(tokens, 16, device=device), torch.randn(tokens, heads, dim, device=device) / 2
    slots = torch.arange(tokens, device=device)[:, None] - torch.tensor([0, 1, 3], device=device)  # negative is padding
    mask = (slots[:, :, None] == torch.arange(tokens, device=device)).any(1)

    def sparse(q, k, v, sinks):
        return attn.sparse_attention(q, k, v, slots, sinks=sinks, backend=backend)[0]

    def dense(q, k, v, sinks):
        return attn.reference.attention(q[None], k[None], v[None], mask=mask, sinks=sinks)[0]

    def losses(attend):
        torch.manual_seed(0)
        projection = torch.nn.Linear(16, (heads + 2) * dim, device=device)
        sinks = torch.zeros(heads, device=device, requires_grad=True)
        optimizer = torch.optim.SGD([*projection.parameters(), sinks], lr=1.5, momentum=0.5)
        for _ in range(12):
            loss = (
                (attend(*projection(x).view(tokens, -1, dim).split([heads, 1, 1], 1), sinks) - target).square().mean()
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    found = list(losses(sparse))
    assert found == pytest.approx(list(losses(dense)), rel=1e-3)
    assert found[-1] < found[0] / 2
