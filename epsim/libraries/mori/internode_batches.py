"""Groups the chunks of MORI-EP's internode kernels into batches, so that a simulated rank needs few verbs.

The kernels send, signal and forward each chunk of 64 tokens on its own. A *batch* is a run of chunks that epsim moves
together. A token goes to the rank of the same index in each node, called the forwarder.
"""

from itertools import pairwise

import numpy as np

from epsim._util.arrays import Ints, stable_argsort
from epsim.job.workload.token_copies import TokenCopies, make_deduplicated_copies
from epsim.libraries.mori import buffer_layout, kernel_config
from epsim.libraries.mori.options_and_features import MoriJob
from epsim.protocol import World

MAX_BATCHES = 4


class ChunkBatches:
    """The tokens that each rank sends to each node, and the copies that each rank forwards, in each batch."""

    def __init__(self, job: MoriJob, world: World, num_rounds: int) -> None:
        """The chunks that the RDMA blocks handle in the same round cannot overlap, so they are in the same batch."""
        shape, node_size = job.workload, kernel_config.ranks_per_node(job)
        num_chunks, num_nodes = kernel_config.num_chunks(job), kernel_config.num_nodes(job)
        self.number = max(min(num_rounds, num_chunks, MAX_BATCHES), 1)
        first_chunks = np.arange(self.number + 1) * num_chunks // self.number
        edges = np.minimum(first_chunks * kernel_config.CHUNK_TOKENS, shape.tokens)
        batches = [job.routing.selected[:, start:end] for start, end in pairwise(edges.tolist())]

        sizes = np.diff(edges)[:, np.newaxis, np.newaxis]
        self.tokens = np.broadcast_to(sizes, (self.number, shape.ep, num_nodes))
        """The tokens that cross the network, as batches x source ranks x nodes. Low latency sends whole chunks."""
        if not kernel_config.is_low_latency(job):
            by_node = [make_deduplicated_copies(batch, shape.local_experts * node_size) for batch in batches]
            self.tokens = np.array([each.counts[:, :num_nodes] for each in by_node])
        self.chunks = np.diff(first_chunks)
        """The number of chunks in each batch."""
        self.writes = np.minimum(self.tokens, self.chunks[:, None, None] + self.tokens * (sizes - self.tokens) // sizes)
        """The expected number of dispatch's writes, each of which is a run of consecutive tokens in one chunk."""

        # Copies are numbered by source rank and then by token, so those of one rank and batch are consecutive.
        by_batch = (make_deduplicated_copies(batch, shape.local_experts) for batch in batches)
        if buffer_layout.needs_slots(job, world):
            copies, num_sent = job.routing.per_rank, np.array([each.num_sent for each in by_batch]).T
        else:
            counts = np.stack([each.counts for each in by_batch], axis=1)
            copies, num_sent = TokenCopies.from_counts(counts), np.count_nonzero(counts, axis=2)
        self.copies = copies
        """Unless they need slots, those of one batch and one pair of ranks share an id."""
        batch_by_copy = np.tile(np.arange(self.number), shape.ep).repeat(num_sent.ravel())
        forwarders = copies.target // node_size * node_size + copies.source % node_size
        groups = forwarders * (self.number + 1) + np.where(forwarders == copies.source, self.number, batch_by_copy)
        ends = np.bincount(groups, minlength=shape.ep * (self.number + 1)).cumsum()
        self._ids = np.split(stable_argsort(groups), ends[:-1])

    def forwarded_by(self, rank: int, batch: int) -> Ints:
        """Returns the ids of the copies that the rank passes on for other nodes in one batch."""
        return self._ids[rank * (self.number + 1) + batch]

    def kept_in_node(self, rank: int) -> Ints:
        """Returns the ids of the rank's own copies that go to its own node."""
        return self.forwarded_by(rank, self.number)
