"""The memory that a batch job takes out of `--ram`. A plan can import this without a tokenizer."""

from offload.sizes import MIB

MAX_REQUEST_NBYTES = 16 * MIB  # on the heap. The last request to be queued may take the queue past its limit.
WORKLIST_CACHE_NBYTES = 2 * MIB
RESERVED_NBYTES = MAX_REQUEST_NBYTES + WORKLIST_CACHE_NBYTES
