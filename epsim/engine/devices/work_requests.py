"""The layout of the array that holds RDMA work requests.

Each request is a column of one integer array, so that moving a million requests is one numpy operation. The constants
here are the indices of its rows.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from epsim._util.arrays import Ints

QUEUE = 0
"""The send queue, as numbered by `QueuePairs.queues`."""
INDEX = 1
"""The number of requests that were posted on the same queue before this one."""
POST_ID = 2
"""Identifies the verb that posted the request, as an index of `Devices.posts`."""
BURST = 3
"""Identifies the request's burst within its queue. `TimedQueuePairs` defines a burst."""
RINGS_DOORBELL = 4

# These rows describe a put or a get.
SIZE_BYTES = 5
IS_GET = 6
LIMIT_LINK = 7
"""The network link that enforces the transfer's `Limit`, or `NO_LINK`."""
MESSAGE_ID = 8
"""The message's id in the `TokenLedger`, or `NO_TOKENS`."""

# These rows describe a signal.
FLAGS = 9
"""The `Flags.number` of the flags that the signal adds to, or `NO_FLAGS` for a put or a get."""
WORD = 10
IS_PLAIN_WRITE = 11
ADDEND = 12

MESSAGES = 13
"""The number of messages that the request costs a proxy and a NIC."""

_NUM_ROWS = 14
NO_TOKENS = -1
NO_FLAGS = -1

_DEFAULTS = [{MESSAGE_ID: NO_TOKENS, FLAGS: NO_FLAGS, MESSAGES: 1}.get(row, 0) for row in range(_NUM_ROWS)]

Posted = dict[int, Any]
"""The requests of one verb, by row: an array, or one number for all. `QUEUE` is an array.

Without the rows for them, the requests carry no tokens and no signal.
"""


def stored(verb: Posted, num_queues: int) -> Posted:
    """Returns a compact copy, because a program may reuse its own arrays before a NIC has read the requests."""
    narrow_rows = (WORD, QUEUE) if num_queues <= 2**31 else (WORD,)
    return verb | {
        row: values.astype(np.int32 if row in narrow_rows else values.dtype)
        for row, values in verb.items()
        if isinstance(values, np.ndarray) and row != MESSAGE_ID
    }


def to_table(verbs: Sequence[Posted], *, after: Ints | None = None) -> Ints:
    """Returns the verbs' requests as one array of rows x requests, which begins with those in `after`."""
    end = 0 if after is None else after.shape[1]
    table = np.empty((_NUM_ROWS, end + sum(len(verb[QUEUE]) for verb in verbs)), np.int64)
    if end:
        table[:, :end] = after
    for verb in verbs:
        start, end, numbers, arrays = end, end + len(verb[QUEUE]), _DEFAULTS.copy(), []
        for row, values in verb.items():
            if isinstance(values, np.ndarray):
                arrays.append(row)
            else:
                numbers[row] = values
        table[:, start:end] = np.array(numbers)[:, np.newaxis]
        for row in arrays:
            table[row, start:end] = verb[row]
    return table
