"""Copies between parts of device arrays, against NumPy."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from edge.runtime.backends.device_memory import Copier, MemoryPool
from edge.runtime.gpu import DeviceArray, Gpu
from tests.conftest import HAS_GPU


@pytest.fixture(params=[pytest.param("", marks=[pytest.mark.gpu] * HAS_GPU)])
def gpu(request):
    if not HAS_GPU:
        request.getfixturevalue("driver")
    gpu = Gpu(0)
    with gpu.current():
        yield gpu
    gpu.close()


def on_device(gpu, arrays):
    kept = MemoryPool(gpu).like({name: DeviceArray(0, x.shape, x.dtype) for name, x in enumerate(arrays)})
    for target, array in zip(kept.values(), arrays, strict=True):
        gpu.upload(target, array)
    return list(kept.values())


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data(), axes=st.integers(1, 4), count=st.integers(1, 5))
def test_it_copies_what_numpy_would(gpu, data, axes, count):
    part, *margins = (
        np.array(data.draw(st.lists(st.integers(n, 3), min_size=axes, max_size=axes)))
        for n in (1, 0, 0, 0, 0)
    )
    to, of = (tuple(map(slice, before, before + part)) for before in margins[:2])
    types, random = (
        data.draw(st.lists(st.sampled_from(["i2", "i4"]), min_size=count, max_size=count)),
        np.random.default_rng(0),
    )
    targets, sources = (
        [random.integers(999, size=part + a + b).astype(t) for t in types]
        for a, b in (margins[::2], margins[1::2])
    )
    device_targets = on_device(gpu, targets)
    Copier(gpu).copy(device_targets, to, on_device(gpu, sources), of)
    for found, target, source in zip(device_targets, targets, sources, strict=True):
        target[to] = source[of]
        assert np.array_equal(gpu.download(found), target)


def test_all_the_layers_of_a_cache_take_a_call_for_each_head(driver, gpu):
    caches, new = (on_device(gpu, [np.zeros((4, 3, slots, 8), "f2")] * 60) for slots in (32, 1))
    copier = Copier(gpu)
    driver.calls.clear()
    copier.copy(caches, (slice(1, 2), slice(None), slice(7, 8)), new, (slice(1, 2),))
    assert driver.calls == ["cuMemcpy2DAsync"] * 3


def test_uploads_outlive_their_arrays_and_the_staging_memory(gpu):
    copier, targets = Copier(gpu), on_device(gpu, [np.zeros(100_000, "i4")] * 7)
    for number, target in enumerate(targets):
        copier.upload(target, np.full(100_000, number, "i4"))
    assert [set(gpu.download(target).tolist()) for target in targets] == [{n} for n in range(7)]


def test_a_block_is_reused_only_when_its_last_array_is_dropped(gpu):
    pool, shapes = MemoryPool(gpu), dict.fromkeys("ab", DeviceArray(0, (9,), np.dtype("f4")))
    first = pool.like(shapes)
    address, held = first["a"].pointer, first["b"][2:]
    del first
    second = pool.like(shapes)
    assert second["a"].pointer != address
    del held
    assert pool.like(shapes)["a"].pointer == address
