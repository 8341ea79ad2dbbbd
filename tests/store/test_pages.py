from offload.spec.batch import Batch, Segment
from offload.store.pages import PageTables


def test_pages_are_promised_taken_lowest_first_and_given_back():
    tables = PageTables(6)
    assert tables.admit("a", 65) and tables.admit("b", 64) and not tables.admit("c", 33)
    assert tables.top == 0
    tables.grow("a", 33)
    tables.grow("b", 1)
    tables.grow("a", 65)
    assert tables.top == 4
    tables.release("a")
    assert tables.top == 3 and tables.admit("c", 128)
    tables.grow("c", 96)
    batch = Batch.pack([Segment("b", 0, [7]), Segment("c", 0, [7])])
    assert tables.stacked(batch).tolist() == [[2, 0, 0], [0, 1, 3]]
    tables.release("b")
    tables.release("c")
    assert tables.top == 0
