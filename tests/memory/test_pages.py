import pytest

from offload.memory.kv_layout import KVCapacity, KVLayout, window_pages
from offload.memory.kv_manager import KVCacheManager
from offload.ops.batch import Batch, Segment
from offload.ops.pages import PageLayout
from offload.quant.formats import F16


def tables_for(window, most, sweep_tokens=64):
    return KVCacheManager(KVLayout((), (PageLayout(1, 8, F16, window),)), most, sweep_tokens)


def test_pages_are_promised_taken_lowest_first_and_given_back():
    tables = tables_for(None, KVCapacity(6, 8))
    assert tables.admit("a", 65) and tables.admit("b", 64) and not tables.admit("c", 33)
    assert tables.fill.num_pages == 0
    tables.grow("a", 33)
    tables.grow("b", 1)
    tables.grow("a", 65)
    assert tables.fill == (4, 1)
    tables.release("a")
    assert tables.fill.num_pages == 3 and tables.admit("c", 128)
    tables.grow("c", 96)
    batch = Batch.pack([Segment("b", 0, [7]), Segment("c", 0, [7])])
    assert tables.stacked(batch, None).tolist() == [[2, 0, 0], [0, 1, 3]]
    tables.release("b")
    tables.release("c")
    assert tables.fill.num_pages == 0


def test_no_more_sequences_start_than_have_room_for_their_state():
    tables = tables_for(40, KVCapacity(99, 2))
    assert tables.admit("a", 1) and tables.admit("b", 1) and not tables.admit("c", 1)
    tables.release("a")
    assert tables.admit("c", 1)


@pytest.mark.parametrize("window", [1, 32, 33, 100])
def test_a_windowed_layer_keeps_only_its_window(window):
    tables, highest = tables_for(window, KVCapacity(999, 2)), 0
    assert tables.admit("a", 9999) and tables.admit("b", 9999)
    for step in range(200):
        counts = {"a": 1 + step % 47, "b": 17}
        batch = Batch.pack([Segment(name, tables[name].num_tokens, [0] * n) for name, n in counts.items()])
        for name, count in counts.items():
            tables.grow(name, tables[name].num_tokens + count)
        tables.begin(batch)
        rows = tables.stacked(batch, window)
        seen = [
            page
            for row, segment in zip(rows, batch.segments, strict=True)
            for page in row[
                max(segment.num_past + 1 - window, 0) // 32 : -(
                    -(segment.num_past + len(segment.token_ids)) // 32
                )
            ]
        ]
        assert len(set(seen)) == len(seen) and tables.fill.num_sequences <= 2
        highest = max(highest, *seen)
        for name, count in counts.items():
            if step % 5:
                tables.commit(name, range(count))
    assert highest < window_pages(window, 2, 64) < tables.fill.num_pages / 10


def test_an_interrupted_count_loses_no_page(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    tables = tables_for(40, KVCapacity(4, 1))
    assert tables.admit("a", 128)
    tables.grow("a", 128)
    tables.release("a")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("offload.memory.kv_manager._FreePages", interrupt)
        tables.packed_fill()
    assert tables.admit("b", 128)
    tables.grow("b", 128)
    assert tables.fill == (4, 1)
