"""The memory that the server takes out of `--ram`. A plan can import this without the web stack."""

from offload.sizes import KIB, MIB

MAX_CONNECTIONS = 256
CONNECTION_NBYTES = 16 * KIB  # for a request's headers, and later for its write buffer
ALLOWANCE_NBYTES = 32 * MIB  # for all requests together
HEADROOM_NBYTES = 4 * MIB  # the part of that allowance which only replies under way may use
RESERVED_NBYTES = ALLOWANCE_NBYTES + MAX_CONNECTIONS * CONNECTION_NBYTES
