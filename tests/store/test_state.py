import numpy as np

from offload.spec.batch import Batch, Segment
from offload.spec.pages import PageLayout
from offload.spec.tensors import F16
from offload.store import StateStore

LAYOUT = PageLayout(1, 1, 8, F16)


def test_pages_are_promised_taken_lowest_first_and_given_back():
    state = StateStore(LAYOUT, np.zeros(LAYOUT.nbytes(6 * 32), np.uint8), 6, kernels=None)
    assert state.admit("a", 65) and state.admit("b", 64) and not state.admit("c", 33)
    assert state.nbytes == 0
    state.grow("a", 33)
    state.grow("b", 1)
    state.grow("a", 65)
    assert state.nbytes == 4 * LAYOUT.page_nbytes
    state.release("a")
    assert state.nbytes == 3 * LAYOUT.page_nbytes and state.admit("c", 128)
    state.grow("c", 96)
    batch = Batch.pack([Segment("b", 0, [7]), Segment("c", 0, [7])])
    assert state.page(batch).tables.tolist() == [[2, 0, 0], [0, 1, 3]]
    state.release("b")
    state.release("c")
    assert state.nbytes == 0
