"""The C++ kernels against FP64: on a GPU if there is one, and always in the emulator."""

import math
from itertools import combinations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from edge.cpp_ext import ops, reference
from edge.cpp_ext.library import SCALES, SLOTS
from edge.cpp_ext.ops import view_of

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
TYPES = st.sampled_from(list(TOLERANCE))
REGIMES = pytest.mark.parametrize("queries", [1, 3, 70], ids=["decode", "beams", "tiled"])


class Kernels:
    """Puts each result inside a band of NaN, which shows any write that strays or is missed."""

    def __init__(self, library, device):
        self.library, self.device = library, device

    def __call__(self, operator, inputs, shape, **attributes):
        memory = torch.full((math.prod(shape) + 128,), math.nan, dtype=inputs[0].dtype, device=self.device)
        out, moved = memory[64:-64].view(shape), [self._moved(x) for x in inputs if x is not None]
        getattr(self.library, operator)(*map(view_of, moved), out=view_of(out), stream=0, **attributes)
        assert memory[:64].isnan().all() and memory[-64:].isnan().all()
        return out.cpu().double()

    def _moved(self, x):
        """Keeps the strides and the offset, which `to` would not."""
        whole = x.as_strided([x.untyped_storage().size() // x.element_size()], [1], 0)
        return whole.to(self.device).as_strided(x.shape, x.stride(), x.storage_offset())


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernels(request):
    return Kernels(
        request.getfixturevalue("gpu_library" if request.param == "cuda" else "emulated_library"),
        request.param,
    )


def operands(queries, keys, width, value_width, dtype=torch.float16, batch=2, heads=1):
    """Queries and keys are small integers, so every type gives the same scores, and many of them tie."""
    torch.manual_seed(0)
    query, key = (torch.randint(-2, 3, (batch, heads, rows, width)).to(dtype) for rows in (queries, keys))
    return query, key, torch.randn(batch, heads, keys, value_width).to(dtype)


def check_attention(kernels, query, key, value, mask=None, threshold=0.0, scale=0.125):
    expected = reference.sparse_attention(
        query.double(), key.double(), value.double(), mask, threshold, scale
    )
    found = kernels(
        "sparse_attention", [query, key, value, mask], expected.shape, threshold=threshold, scale=scale
    )
    torch.testing.assert_close(found, expected, atol=TOLERANCE[query.dtype], rtol=TOLERANCE[query.dtype])
    return found


@given(st.integers(1, 6), st.sampled_from([-math.inf, -0.5, 0.5, 9.0]), st.integers(0, 100))
def test_the_attention_reference_is_the_definition(keys, threshold, seed):
    query, key, value = (x.double() for x in operands(3, keys, 2, 4, batch=1))
    mask = torch.rand(1, 1, 3, keys, generator=torch.Generator().manual_seed(seed)) < 0.6
    found = reference.sparse_attention(query, key, value, mask, threshold, 0.5)[0, 0]
    for row, scores, valid in zip(found, (query @ key.mT)[0, 0] / 2, mask[0, 0], strict=True):
        candidates = [n for n in range(keys) if valid[n]]
        counted = [n for n in candidates if scores[n] >= threshold] or sorted(
            candidates, key=lambda n: -scores[n]
        )[:1]
        torch.testing.assert_close(row, scores[counted].softmax(0) @ value[0, 0, counted])


@given(
    sizes=st.tuples(
        st.integers(1, 9), st.integers(1, 70), *[st.sampled_from([1, 7, 8, 40, 64, 130, 264])] * 2
    ),
    dtype=TYPES,
    threshold=st.sampled_from([-math.inf, 0.0, 1.5]),
    masked=st.booleans(),
)
def test_few_queries(kernels, sizes, dtype, threshold, masked):
    inputs = operands(*sizes, dtype, heads=2)
    check_attention(kernels, *inputs, torch.rand(2, 2, *sizes[:2]) < 0.7 if masked else None, threshold)


@given(
    sizes=st.tuples(st.integers(16, 80), st.integers(1, 140), *[st.sampled_from([8, 40, 64, 72, 128])] * 2),
    dtype=st.sampled_from([torch.float16, torch.bfloat16]),
    threshold=st.sampled_from([-math.inf, 0.0, 3.0]),
    masked=st.booleans(),
)
def test_many_queries(kernels, sizes, dtype, threshold, masked):
    inputs = operands(*sizes, dtype, batch=1, heads=2)
    check_attention(kernels, *inputs, torch.rand(1, 2, *sizes[:2]) < 0.7 if masked else None, threshold)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(
    "sizes", [(1, 40, 512, 512), (5, 9, 1024, 1024), (3, 1100, 16, 24), (17, 33, 136, 8), (20, 5, 9, 8)]
)
def test_the_widest_and_the_longest(kernels, sizes, dtype):
    check_attention(kernels, *operands(*sizes, dtype), threshold=1.0)


@REGIMES
def test_one_key_gives_its_value(kernels, queries):
    query, key, value = operands(queries, 1, 16, 16)
    assert torch.equal(
        check_attention(kernels, query, key, value), value.expand(-1, -1, queries, -1).double()
    )


@REGIMES
def test_with_every_score_too_low_the_first_best_valid_key_counts(kernels, queries):
    query, key, value = operands(queries, 600, 8, 8)
    query[:], key[:, :, [5, 133, 134, 150, 200, 550]] = 1, 3
    mask = (torch.arange(600) != 5).view(1, 1, 1, -1)
    found = check_attention(kernels, query, key, value, mask, threshold=1e4)
    assert torch.equal(found, value[:, :, 133:134].expand_as(found).double())


@REGIMES
def test_a_score_on_the_threshold_counts(kernels, queries):
    query, key, value = operands(queries, 4, 8, 8)
    query[:], key[:] = 1, torch.tensor([0, 1, 1, 0]).view(4, 1)
    found = check_attention(kernels, query, key, value, threshold=1.0)
    torch.testing.assert_close(found[:, :, 0], value[:, :, 1:3].double().mean(2), atol=2e-3, rtol=0)


@REGIMES
@pytest.mark.parametrize("threshold", [-math.inf, 0.0])
def test_a_row_with_no_valid_key_gives_zeros(kernels, queries, threshold):
    mask = torch.ones(2, 1, 1, 530, dtype=torch.bool)
    mask[0], mask[1, ..., :520] = False, False
    found = check_attention(kernels, *operands(queries, 530, 8, 8), mask, threshold)
    assert not found[0].any() and found[1].any()


@REGIMES
def test_large_scores_stay_finite(kernels, queries):
    query, key, value = operands(queries, 70, 64, 16)
    check_attention(kernels, 128 * query, 128 * key, value, threshold=-math.inf, scale=1.0)


@REGIMES
@pytest.mark.parametrize("offset", [8, 3])
def test_strided_and_shared_tensors(kernels, queries, offset):
    def strided(x):
        memory = torch.full(
            (x.shape[0], x.shape[2] + 1, x.shape[1], x.shape[3] + 16), math.nan, dtype=x.dtype
        )
        return memory[:, 1:, :, offset : offset + x.shape[3]].transpose(1, 2).copy_(x)

    query, key, value = map(strided, operands(queries, 21, 24, 16, heads=3))
    mask = (torch.rand(21, queries) < 0.8).T[None, None]
    check_attention(kernels, query, key[:1].expand_as(key), value[:, :1].expand_as(value), mask)


@pytest.mark.parametrize("queries", [1, 3])
def test_a_decode_step_does_not_read_dropped_values(kernels, queries):
    query, key, value = operands(queries, 40, 64, 64)
    expected = check_attention(kernels, query, key, value, threshold=1.0)
    dropped = (query.double() @ key.double().mT / 8 < 1).all(2)
    value[dropped] = math.nan
    found = kernels("sparse_attention", [query, key, value], expected.shape, threshold=1.0, scale=0.125)
    assert dropped.any() and torch.equal(found, expected)


@given(st.integers(4, 8), st.integers(1, 5))
def test_the_relation_reference_is_the_mean_over_all_subsets(regions, width):
    torch.manual_seed(0)
    projections, bias = torch.randn(2, regions, SLOTS, width), torch.randn(2, len(SCALES), width)
    found = reference.relation_pooling(projections, bias)
    for scale, slots in enumerate(projections.split(SCALES, 2)):
        subsets = combinations(range(regions), SCALES[scale])
        sums = [sum(slots[:, region, slot] for slot, region in enumerate(subset)) for subset in subsets]
        torch.testing.assert_close(found[:, scale], (torch.stack(sums) + bias[:, scale]).relu().mean(0))


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("regions", range(4, 17))
def test_relation_pooling(kernels, regions, dtype):
    torch.manual_seed(0)
    width = [1, 31, 64, 70][regions % 4]
    projections, bias = torch.randn(3, regions, SLOTS, width).to(dtype), torch.randn(3, 3, width).to(dtype)
    expected = reference.relation_pooling(projections.double(), bias.double())
    found = kernels("relation_pooling", [projections, bias], bias.shape)
    torch.testing.assert_close(found, expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


def test_an_empty_batch_does_nothing(kernels):
    assert check_attention(kernels, *operands(3, 4, 8, 8, batch=0)).shape == (0, 1, 3, 8)
    assert not kernels("relation_pooling", [torch.ones(0, 6, 9, 4), torch.ones(0, 3, 4)], (0, 3, 4)).numel()


def test_the_c_interface_checks_its_arguments(emulated_library):
    c = emulated_library._c
    statuses = [
        c.edge_relation_pooling(*pointers, 1, m, 8, kind, None)
        for pointers, m, kind in [([8] * 3, 17, 0), ([8] * 3, 6, 9), ([None] * 3, 6, 0)]
    ]
    assert [c.edge_status_text(status).split()[-1] for status in statuses] == [b"range", b"FP32", b"null"]


@pytest.mark.gpu
@REGIMES
def test_another_stream_and_graph_replay(gpu_library, queries):
    inputs = [
        x.cuda() for x in (*operands(queries, 40, 64, 64), torch.randn(2, 6, 9, 64), torch.randn(2, 3, 64))
    ]

    def both():
        return ops.sparse_attention(*inputs[:3], threshold=0.0), ops.relation_pooling(*inputs[3:])

    before, stream, graph = both(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = both()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        for x in inputs[2:]:
            x.mul_(2)
        streamed = both()
        graph.replay()
    stream.synchronize()
    for first, *later in zip(before, streamed, replayed, strict=True):
        for found in later:
            torch.testing.assert_close(found, 2 * first, atol=1e-3, rtol=1e-3)
