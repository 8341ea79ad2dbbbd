import math

import pytest

from offload.memory.kv_layout import KVCapacity, KVLayout, window_pages
from offload.memory.kv_manager import FULL_ATTENTION, KVCacheManager, PageCopy, PagePool
from offload.ops.batch import Batch, Segment
from offload.ops.pages import PageLayout
from offload.quant.formats import F16


def new_manager(window, max_capacity, sweep_tokens=64):
    return KVCacheManager(KVLayout((), (PageLayout(1, 8, F16, window),)), max_capacity, sweep_tokens)


def test_pages_are_reserved_allocated_lowest_first_and_freed():
    kv_manager = new_manager(None, KVCapacity(6, 8))
    assert kv_manager.admit("a", 65) and kv_manager.admit("b", 64) and not kv_manager.admit("c", 33)
    assert kv_manager.usage.capacity.num_pages == 0
    kv_manager.allocate("a", 33)
    kv_manager.allocate("b", 1)
    kv_manager.allocate("a", 65)
    assert kv_manager.usage.capacity == (4, 1)
    kv_manager.release("a")
    assert kv_manager.usage.capacity.num_pages == 3 and kv_manager.admit("c", 128)
    kv_manager.allocate("c", 96)
    assert [kv_manager[name].pages[FULL_ATTENTION] for name in "bc"] == [[2], [0, 1, 3]]
    kv_manager.release("b")
    kv_manager.release("c")
    assert kv_manager.usage.capacity.num_pages == 0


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
        rows = [kv_manager[name].pages[PagePool(window)] for name in counts]
        seen = []
        for row, segment in zip(rows, batch.segments, strict=True):
            first = max(segment.num_past + 1 - window, 0) // 32
            seen.extend(row[first : math.ceil((segment.num_past + len(segment.token_ids)) / 32)])
        assert len(set(seen)) == len(seen) and kv_manager.usage.capacity.num_sequences <= 2
        highest = max(highest, *seen)
        for name, count in counts.items():
            if step % 5:
                kv_manager.commit(name, range(count))
    assert highest < window_pages(window, 2, 64) < kv_manager.usage.capacity.num_pages / 10


def test_an_interrupt_while_building_a_free_list_leaks_no_page(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    kv_manager = new_manager(40, KVCapacity(4, 1))
    assert kv_manager.admit("a", 128)
    kv_manager.allocate("a", 128)
    kv_manager.release("a")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("offload.memory.kv_manager._FreeList", interrupt)
        _ = kv_manager.usage
    assert kv_manager.admit("b", 128)
    kv_manager.allocate("b", 128)
    assert kv_manager.usage.capacity == (4, 1)


def run(kv_manager, sequence, count):
    num_past = kv_manager[sequence].num_tokens
    kv_manager.allocate(sequence, num_past + count)
    kv_manager.begin_sweep(Batch.pack([Segment(sequence, num_past, [0] * count)]))
    kv_manager.commit(sequence, range(count))


def with_a_fork(max_pages=8):
    """Return a manager in which "b" shares the first 40 of the 50 tokens of "a"."""
    kv_manager = new_manager(None, KVCapacity(max_pages, 8))
    assert kv_manager.admit("a", 64)
    run(kv_manager, "a", 50)
    assert kv_manager.admit("b", 64, kv_manager["a"].fork(40))
    return kv_manager


def test_a_shared_full_page_is_reserved_once():
    kv_manager = with_a_fork(max_pages=3)
    assert not kv_manager.reserve("b", 65) and not kv_manager.admit("c", 1)
    kv_manager.release("a")
    assert kv_manager.reserve("b", 96)


def test_copy_on_write_copies_only_a_last_page_that_is_still_shared():
    kv_manager = with_a_fork()
    kv_manager.copy_on_write("b")
    assert kv_manager["b"].pages[FULL_ATTENTION] == [0, 2]
    assert list(kv_manager.take_copies()) == [PageCopy(FULL_ATTENTION, source=1, target=2)]

    kv_manager = with_a_fork()
    kv_manager.release("a")
    kv_manager.copy_on_write("b")
    assert kv_manager["b"].pages[FULL_ATTENTION] == [0, 1] and not kv_manager.pending_copies


def test_a_copy_stays_queued_until_it_is_made_or_nothing_needs_it():
    kv_manager = with_a_fork()
    kv_manager.copy_on_write("b")
    interrupted = next(kv_manager.take_copies())
    kv_manager.release("a")
    assert list(kv_manager.pending_copies) == [interrupted]
    kv_manager.release("b")
    assert not kv_manager.pending_copies and kv_manager.usage.capacity.num_pages == 0


def test_compaction_keeps_room_for_its_sources_until_they_are_copied():
    kv_manager = new_manager(None, KVCapacity(8, 8))
    for name in "ab":
        assert kv_manager.admit(name, 64)
        run(kv_manager, name, 32)
        kv_manager.allocate(name, 64)
    kv_manager.release("a")
    kv_manager.compact()
    assert kv_manager["b"].pages[FULL_ATTENTION] == [1, 0]
    assert kv_manager.usage.capacity.num_pages == kv_manager.committed_end(FULL_ATTENTION) == 3
    assert list(kv_manager.take_copies()) == [PageCopy(FULL_ATTENTION, source=2, target=1)]
    assert kv_manager.usage.capacity.num_pages == 2
