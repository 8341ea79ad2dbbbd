import math

import pytest

from offload.memory.kv_layout import KVCapacity, KVLayout, window_pages
from offload.memory.kv_manager import KVCacheManager
from offload.ops.batch import Batch, Segment
from offload.ops.pages import PageLayout
from offload.quant.formats import F16


def new_manager(window, max_capacity, sweep_tokens=64):
    return KVCacheManager(KVLayout((), (PageLayout(1, 8, F16, window),)), max_capacity, sweep_tokens)


def test_pages_are_reserved_allocated_lowest_first_and_freed():
    kv_manager = new_manager(None, KVCapacity(6, 8))
    assert kv_manager.admit("a", 65) and kv_manager.admit("b", 64) and not kv_manager.admit("c", 33)
    assert kv_manager.used_capacity.num_pages == 0
    kv_manager.allocate("a", 33)
    kv_manager.allocate("b", 1)
    kv_manager.allocate("a", 65)
    assert kv_manager.used_capacity == (4, 1)
    kv_manager.release("a")
    assert kv_manager.used_capacity.num_pages == 3 and kv_manager.admit("c", 128)
    kv_manager.allocate("c", 96)
    batch = Batch.pack([Segment("b", 0, [7]), Segment("c", 0, [7])])
    assert kv_manager.block_tables(batch, None).tolist() == [[2, 0, 0], [0, 1, 3]]
    kv_manager.release("b")
    kv_manager.release("c")
    assert kv_manager.used_capacity.num_pages == 0


def test_no_more_sequences_start_than_have_room_for_their_state():
    kv_manager = new_manager(40, KVCapacity(99, 2))
    assert kv_manager.admit("a", 1) and kv_manager.admit("b", 1) and not kv_manager.admit("c", 1)
    kv_manager.release("a")
    assert kv_manager.admit("c", 1)


@pytest.mark.parametrize("window", [1, 32, 33, 100])
def test_a_windowed_layer_keeps_only_its_window(window):
    kv_manager = new_manager(window, KVCapacity(999, 2))
    highest = 0
    assert kv_manager.admit("a", 9999) and kv_manager.admit("b", 9999)
    for step in range(200):
        counts = {"a": 1 + step % 47, "b": 17}
        batch = Batch.pack(
            [Segment(name, kv_manager[name].num_tokens, [0] * n) for name, n in counts.items()]
        )
        for name, count in counts.items():
            kv_manager.allocate(name, kv_manager[name].num_tokens + count)
        kv_manager.begin_sweep(batch)
        rows = kv_manager.block_tables(batch, window)
        seen = []
        for row, segment in zip(rows, batch.segments, strict=True):
            first = max(segment.num_past + 1 - window, 0) // 32
            seen.extend(row[first : math.ceil((segment.num_past + len(segment.token_ids)) / 32)])
        assert len(set(seen)) == len(seen) and kv_manager.used_capacity.num_sequences <= 2
        highest = max(highest, *seen)
        for name, count in counts.items():
            if step % 5:
                kv_manager.commit(name, range(count))
    assert highest < window_pages(window, 2, 64) < kv_manager.used_capacity.num_pages / 10


def test_an_interrupt_while_building_a_free_list_leaks_no_page(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    kv_manager = new_manager(40, KVCapacity(4, 1))
    assert kv_manager.admit("a", 128)
    kv_manager.allocate("a", 128)
    kv_manager.release("a")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("offload.memory.kv_manager._FreeList", interrupt)
        kv_manager.compacted_capacity()
    assert kv_manager.admit("b", 128)
    kv_manager.allocate("b", 128)
    assert kv_manager.used_capacity == (4, 1)
