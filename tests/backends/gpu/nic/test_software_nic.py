"""Tests the software NIC on host memory. Entries are packed here from the layouts in rdma-core's mlx5dv.h."""

import ctypes
import shutil
import struct
import time

import numpy as np
import pytest

from epsim._util import shipped_paths
from epsim._util.errors import UnavailableError
from epsim.backends.gpu.nic.settings_and_counters import NicFaults, SoftwareNicSettings
from epsim.backends.gpu.nic.software_nic import RequestKind, SoftwareNic, payload_bytes_by_peer
from epsim.backends.gpu.toolchain import vendor_wheels

FAST = SoftwareNicSettings(gbytes_s=1e6, latency_us=0)
TIMEOUT_S = 60
NEVER_US = 1e12


def put(local, remote, size, *, peer=1, local_key=0, opcode=0x08):
    return opcode, struct.pack(">QI4xIIQ", remote, peer, size, local_key, local)


def get(local, remote, size, *, peer=1):
    return put(local, remote, size, peer=peer, opcode=0x10)


def inline(remote, data):
    return 0x08, struct.pack(">QI4xI", remote, 1, 1 << 31 | len(data)) + data


def add64(remote, addend, *, fetched=248):
    return 0x12, struct.pack(">QI4xq8xIIQ", remote, 1, addend, 8, 0, fetched)


def add32(remote, addend, *, field_boundary=0):
    return 0x08000015, struct.pack(">QI4xiI8xIIQ", remote, 1, addend, field_boundary, 4, 0, 248)


NOP, DUMP = (0x00, b""), (0x23, struct.pack(">IIQ", 1, 0, 0))


def view(address, dtype, *shape):
    size_bytes = np.dtype(dtype).itemsize * int(np.prod(shape))
    return np.frombuffer((ctypes.c_char * size_bytes).from_address(address), dtype).reshape(shape)


class Poster:
    """Rank 0 of 3, with 2 QPs per peer. Its memory counts up from 1, and that of the others is zero."""

    def __init__(self, library, *, style="epsim", depth=8, size=256, settings=FAST):
        self.nic, self.style, self.depth = SoftwareNic(library, settings), style, depth
        self.memory = np.zeros((3, size), np.uint8)
        self.memory[0] = np.arange(size) % 251 + 1
        regions = [row.ctypes.data for row in self.memory]
        if style == "epsim":
            self.queues = self.nic.create_queues(regions, size, qps_per_peer=2, qp_depth=depth)
            self.posted = view(self.queues.doorbells, np.uint64, 6, 4)[:, 2]
        else:
            self.posted = np.zeros((6, 5), np.uint64)[:, 3]
            self.queues = self.nic.create_gdaki_queues(
                regions,
                size,
                qps_per_peer=2,
                qp_depth=depth,
                cpu_proxy=style == "proxy",
                posted_address=self.posted.ctypes.data,
                posted_stride_bytes=40,
            )

    def table_idx(self, peer, qp):
        return peer * 2 + qp if self.style == "epsim" else qp * 3 + peer

    def post(self, *requests, peer=1, qp=0, ring=True):
        idx = self.table_idx(peer, qp)
        for opcode, segments in requests:
            index = int(self.posted[idx])
            entry = struct.pack(">I12x", opcode | index % 2**16 << 8) + segments
            ctypes.memmove(self.queues.entries + (idx * self.depth + index % self.depth) * 64, entry, len(entry))
            self.posted[idx] += 1
        if ring:
            self.ring(int(self.posted[idx]), peer, qp)

    def ring(self, count, peer=1, qp=0):
        word = int.from_bytes(struct.pack(">I", count % 2**16 << 8), "little") if self.style == "nccl" else count
        view(self.queues.doorbells, np.uint64, 6, 4)[self.table_idx(peer, qp), 0] = word

    def run(self, *requests, **where):
        self.post(*requests, **where)
        assert self.nic.drain(TIMEOUT_S)

    def counts(self, peer=1, qp=0):
        return next((c.posted, c.rung, c.completed) for c in self.nic.counters() if (c.peer, c.qp) == (peer, qp))

    def word(self, offset, dtype=np.int64, *, rank=1):
        return self.memory[rank, offset:].view(dtype)[0]


@pytest.fixture
def make_poster(nic_library):
    posters = []
    yield lambda **options: posters.append(Poster(nic_library, **options)) or posters[-1]
    for poster in posters:
        poster.nic.close()


@pytest.fixture
def poster(make_poster):
    return make_poster()


@pytest.mark.parametrize("style", ["epsim", "nccl", "proxy"])
def test_every_opcode_takes_effect_and_is_recorded(make_poster, style):
    poster = make_poster(style=style)
    poster.memory[2, 100:102] = 77
    poster.run(put(2, 5, 3), inline(16, b"abcd"), add32(20, -3), add64(24, 2**40), NOP, DUMP, qp=1)
    poster.run(get(0, 100, 2, peer=2), peer=2)

    expected = bytes([0] * 5 + [3, 4, 5] + [0] * 8) + b"abcd" + struct.pack("<iq", -3, 2**40)
    assert poster.memory[1].tobytes() == expected.ljust(256, b"\0")
    assert poster.memory[0, :3].tolist() == [77, 77, 3]
    requests = poster.nic.take_requests()
    assert requests.tolist() == [
        (1, 1, RequestKind.PUT, 3),
        *[(1, 1, RequestKind.SIGNAL, size) for size in (4, 4, 8)],
        *[(1, 1, RequestKind.NO_DATA, 0)] * 2,
        (2, 0, RequestKind.GET, 2),
    ]
    assert payload_bytes_by_peer(requests, 3) == [0, 3, 2]
    assert len(poster.nic.take_requests()) == 0
    assert (poster.counts(1, 1), poster.counts(2, 0), poster.counts(1, 0)) == ((6, 6, 6), (1, 1, 1), (0, 0, 0))
    assert (poster.nic.error(), poster.nic.overruns()) == (None, {})


def test_a_request_sees_the_earlier_ones_under_the_same_doorbell(poster):
    poster.run(inline(8, struct.pack("<q", 10)), add64(8, 5), add64(8, 7, fetched=32), get(40, 8, 8))
    assert (poster.word(8), poster.word(32, rank=0), poster.word(40, rank=0)) == (22, 15, 22)


def test_a_32_bit_add_does_not_carry_into_the_next_word(poster):
    poster.run(add32(0, -1), add32(0, 2))
    assert poster.word(0) == 1


def test_a_put_may_be_larger_than_the_staging_buffer(make_poster):
    poster = make_poster(size=9 * 2**20)
    poster.run(put(1, 0, 9 * 2**20 - 1))
    assert np.array_equal(poster.memory[1, :-1], poster.memory[0, 1:])


def test_data_is_written_before_its_signal_and_both_before_the_completion(poster, nic_library):
    poster.run(put(0, 0, 8), add64(8, 1))
    last_write_to = ctypes.CDLL(nic_library).last_write_to
    base = poster.memory[1].ctypes.data
    data, signal, completion = (last_write_to(ctypes.c_void_p(a)) for a in (base, base + 8, poster.queues.completions))
    assert 0 <= data < signal < completion


def test_a_collapsed_completion_holds_the_last_index(poster):
    poster.run(NOP, NOP, NOP)
    assert view(poster.queues.completions, ">u2", 6, 32)[:, 30].tolist() == [0xFFFF, 0xFFFF, 2, *[0xFFFF] * 3]


def test_the_owner_bit_of_a_completion_ring_flips_when_it_wraps(make_poster):
    poster = make_poster(style="nccl", depth=4)
    ring = view(poster.queues.completions, ">u4", 6, 4, 16)[1, :, 15]
    poster.run(NOP, NOP, NOP)
    assert ring.tolist() == [0x00000, 0x10000, 0x20000, 0xFFFFFFFF]
    poster.run(NOP, NOP, NOP)
    assert ring.tolist() == [0x40001, 0x50001, 0x20000, 0x30000]


def test_the_16_bit_doorbell_wraps(make_poster):
    poster = make_poster(style="nccl", depth=32768)
    for _ in range(3):
        poster.run(*[NOP] * 29_999, add64(0, 1))
    assert (poster.counts(), poster.word(0), poster.nic.overruns()) == ((90_000,) * 3, 3, {})


def test_an_older_doorbell_changes_nothing(make_poster):
    poster = make_poster(style="nccl")
    poster.run(NOP, NOP)
    poster.ring(1)
    poster.run(ring=False)
    assert (poster.counts(), poster.nic.overruns()) == ((2, 2, 2), {})


def test_overwritten_entries_are_lost_and_the_queue_goes_on(poster):
    poster.run(*[put(i, i, 1) for i in range(11)])
    assert poster.memory[1, :11].tolist() == [0, 0, 0, 4, 5, 6, 7, 8, 9, 10, 11]
    assert (poster.nic.overruns(), poster.counts(), poster.nic.error()) == ({(1, 0): 3}, (11, 11, 11), None)


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (put(0, 250, 7), "7 bytes at remote offset 250 lie outside the region of 256 bytes"),
        (put(2**64 - 1, 0, 2), "2 bytes at local offset -1"),
        (put(0, 0, 1, local_key=3), "local key 3 is not registered"),
        (put(0, 0, 1, peer=2), "remote key is 2, but the QP's peer has key 1"),
        (add64(4, 1), "not a multiple of 8"),
        (add32(0, 1, field_boundary=0x8000), "one field of 32 bits"),
        (inline(0, b"x" * 29), "29 inline bytes"),
        ((0x11, b""), "opcode 0x11"),
    ],
)
def test_a_bad_entry_is_reported_and_skipped(poster, request_, message):
    poster.run(request_, put(0, 100, 1))
    assert "entry 0 of QP 0 to rank 1" in poster.nic.error()
    assert message in poster.nic.error()
    assert (np.flatnonzero(poster.memory[1:]).tolist(), poster.counts()) == ([100], (2, 2, 2))


@pytest.mark.parametrize("style", ["epsim", "nccl"])
def test_a_request_with_no_doorbell_waits_for_a_release(make_poster, style):
    poster = make_poster(style=style)
    poster.run(add64(0, 1))
    poster.run(add64(0, 10), ring=False)
    assert (poster.counts(), poster.word(0)) == ((2, 1, 1), 1)
    poster.posted[poster.table_idx(1, 0)] += 1  # This entry is reserved, but not written.
    poster.nic.release()
    poster.run(ring=False)
    assert (poster.counts(), poster.word(0), poster.nic.overruns()) == ((3, 2, 2), 11, {})


def test_a_later_doorbell_covers_puts_whose_doorbells_were_dropped(poster):
    poster.nic.set_faults(NicFaults(drop_put_doorbell=True))
    poster.run(put(0, 0, 1), add64(8, 1), put(1, 1, 1))
    assert (poster.counts(), poster.memory[1, :2].tolist()) == ((3, 2, 2), [1, 0])


def test_a_dropped_doorbell_stays_dropped_after_the_fault_is_lifted(poster):
    poster.nic.set_faults(NicFaults(drop_signal_doorbell=True))
    poster.post(put(0, 0, 1), add64(8, 1), inline(16, b"a"))
    poster.nic.set_faults(NicFaults())
    poster.run(ring=False)
    assert (poster.counts(), poster.word(8)) == ((3, 1, 1), 0)
    poster.run(put(1, 1, 1))
    assert (poster.counts(), poster.word(8)) == ((4, 4, 4), 1)


def test_a_signal_overtakes_a_late_put_which_reads_its_source_when_it_lands(poster, eventually):
    poster.nic.set_faults(NicFaults(puts_late_us=NEVER_US))
    poster.post(put(0, 0, 1), add64(8, 1))
    eventually(lambda: poster.word(8) == 1)
    assert not poster.nic.drain(0.02)
    assert (poster.memory[1, 0], poster.counts()) == (0, (2, 2, 0))
    poster.memory[0, 0] = 99
    poster.nic.release()
    poster.run(ring=False)
    assert (poster.memory[1, 0], poster.counts()) == (99, (2, 2, 2))


def test_a_late_put_lands_by_itself(poster):
    poster.nic.set_faults(NicFaults(puts_late_us=1000))
    poster.run(put(0, 0, 1), add64(8, 1))
    assert poster.nic.take_requests()["kind"].tolist() == [RequestKind.SIGNAL, RequestKind.PUT]


def test_a_cut_peer_gets_nothing_until_the_fault_is_lifted(poster):
    poster.nic.set_faults(NicFaults(cut_peers=(1,)))
    poster.run(put(0, 0, 1))
    poster.run(put(0, 0, 1, peer=2), peer=2)
    assert (poster.memory[1:, 0].tolist(), poster.counts()) == ([0, 1], (1, 1, 0))
    poster.nic.set_faults(NicFaults())
    poster.run(ring=False)
    assert poster.memory[1, 0] == 1


def test_a_slow_peer_does_not_hold_up_the_others(poster, eventually):
    poster.nic.set_faults(NicFaults(slowdown_by_peer={1: 1e20}))
    poster.post(put(0, 0, 8))
    eventually(lambda: poster.counts() == (1, 1, 0))
    poster.post(put(0, 0, 8, peer=2), peer=2)
    eventually(lambda: poster.counts(2) == (1, 1, 1))
    assert poster.counts() == (1, 1, 0)


def test_nothing_arrives_sooner_than_the_rate_and_the_latency_allow(make_poster):
    poster = make_poster(settings=SoftwareNicSettings(gbytes_s=1e-5, latency_us=10_000))
    start_s = time.monotonic()
    poster.post(get(0, 0, 100))
    poster.run(get(0, 0, 100, peer=2), peer=2)
    assert time.monotonic() - start_s >= 200 / 1e4 + 2 * 0.01  # A busy host can only make it longer.


def test_qps_are_not_always_served_in_the_same_order(poster):
    first_qps = set()
    for _ in range(30):
        poster.nic.set_faults(NicFaults(cut_peers=(1,)))
        poster.post(NOP, qp=0)
        poster.post(NOP, qp=1)
        poster.nic.set_faults(NicFaults())
        poster.run(ring=False)
        first_qps.add(poster.nic.take_requests()["qp"][0])
    assert first_qps == {0, 1}


def test_the_counters_outlive_a_trap(poster, nic_library, eventually):
    poster.run(NOP, ring=False)
    device = ctypes.CDLL(nic_library)
    device.set_trapped(1)
    try:
        eventually(poster.nic.error)
        assert not poster.nic.drain(TIMEOUT_S)
        poster.nic.close()
    finally:
        device.set_trapped(0)
    assert (poster.counts(), poster.nic.error()) == ((1, 0, 0), "The software NIC stopped. a kernel trapped")


def test_bad_arguments_are_refused(poster, nic_library, tmp_path):
    with pytest.raises(RuntimeError, match="already has queues"):
        poster.nic.create_queues([8], 8, qps_per_peer=1)
    nic = SoftwareNic(nic_library, FAST)
    with pytest.raises(RuntimeError, match="qp_depth is 100, but must be a power of two"):
        nic.create_queues([8], 8, qps_per_peer=1, qp_depth=100)
    with pytest.raises(RuntimeError, match="rank 1 is not mapped"):
        nic.create_queues([8, 0], 8, qps_per_peer=1)
    with pytest.raises(UnavailableError, match="built without NVSHMEM"):
        nic.attach_nvshmem(tmp_path, qps_per_peer=1, qp_depth=128, rank_by_pe=[0], unmapped_pes=[])


def test_the_kernels_posting_code_loses_nothing_when_many_threads_fill_one_queue(
    make_poster, compile_library, tmp_path
):
    shutil.copy(shipped_paths.KERNELS / "software_nic.cuh", tmp_path)
    (tmp_path / "watchdog.cuh").touch()
    kernel = ctypes.CDLL(compile_library(["kernel_poster.cpp"], f"-I{tmp_path}", "-Wno-narrowing"))
    poster = make_poster(depth=16, size=8 * 1001)
    kernel.post_from_threads(ctypes.byref(poster.queues), 24, 1000)
    assert poster.nic.drain(TIMEOUT_S)
    assert np.array_equal(poster.memory[1, :8000], poster.memory[0, :8000])
    assert (poster.word(8000), poster.counts(), poster.nic.overruns()) == (24, (1024, 1024, 1024), {})


def find_nvshmem(version):
    """Looks in the user's cache. That works only during collection, because each test gets an empty cache."""
    try:
        return vendor_wheels.find("nvshmem", version)
    except UnavailableError:
        return None


# QP 1 of 4 to PE 2 of 3 is entry 2 * 4 + 1 of a table that is ordered by PE, and 1 * 3 + 2 of one ordered by QP.
@pytest.mark.parametrize(
    ("wheel", "table_idx"), [(find_nvshmem("3.4.5"), 9), (find_nvshmem("3.8.0"), 5)], ids=["3.4.5", "3.8.0"]
)
def test_it_attaches_to_an_nvshmem_library_and_restores_it(compile_library, nic_library, wheel, table_idx):
    if not wheel:
        pytest.skip("needs the headers of this version of NVSHMEM; see `epsim fetch`")
    flags = f"-I{wheel.root / 'include'}", f"-idirafter{shipped_paths.KERNELS / 'transports/include'}"
    extension = compile_library(["nvshmem_library.cpp"], *flags)
    attachment = compile_library([shipped_paths.KERNELS / "nic/nvshmem_attachment.cpp", nic_library], *flags)
    nic, library = SoftwareNic(attachment, FAST), ctypes.CDLL(extension)
    heaps = np.array([[0, 0], [123, 0], [0, 0]], np.int64)
    addresses = (ctypes.c_void_p * 3)(*(heap.ctypes.data for heap in heaps))
    library.start(addresses, ctypes.c_size_t(16))
    with pytest.raises(RuntimeError, match="with 2 PEs, but its state has 3"):
        nic.attach_nvshmem(extension, qps_per_peer=4, qp_depth=128, rank_by_pe=[3, 11], unmapped_pes=[])

    for total in (5, 10):
        nic.attach_nvshmem(extension, qps_per_peer=4, qp_depth=128, rank_by_pe=[3, 11, 19], unmapped_pes=[2])
        assert (library.num_rc_per_pe(), library.is_mapped(0), library.is_mapped(2)) == (4, 1, 0)
        library.put_and_add(table_idx, 2)
        assert nic.drain(TIMEOUT_S)
        assert (nic.error(), heaps[2].tolist(), library.last_completed(table_idx)) == (None, [123, total], 1)
        assert nic.take_requests().tolist() == [(19, 1, RequestKind.PUT, 8), (19, 1, RequestKind.SIGNAL, 4)]
        nic.close()
        assert (library.num_rc_per_pe(), library.is_mapped(2)) == (-1, 1)
