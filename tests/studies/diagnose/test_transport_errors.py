"""What `diagnose` makes of the lines of NVSHMEM, NCCL, NCCL EP and rdma-core. The forms are those of their macros."""

import pytest

IBGDA = "/b/nvshmem_src/src/modules/transport/ibgda/ibgda.cpp"
HEAP = "/b/src/host/mem/mem_heap.cpp"
INIT = "/b/src/host/init/init.cu"
BOOTSTRAP = "/b/src/modules/bootstrap/uid/ncclSocket/ncclsocket_socket.cpp"
WARN = "n1:71:90 [3] misc/wrap.cc:12 NCCL WARN"
INFO = "n1:71:90 [3] NCCL INFO"
PYTORCH = (
    "[rank3]: torch.distributed.DistBackendError: NCCL error in: /b/NCCLUtils.cpp:77, unhandled system error, "
    "NCCL version 2.27.5\n[rank3]: ncclSystemError: A system call failed.\n[rank3]: Last error:\n[rank3]: "
)
COMPLETION = f"{WARN} NET/IB: Got completion from peer 10.0.0.2<4711> with status="
NO_ADDRESS_HANDLE = f"{IBGDA}:2234: NULL value Unable to create ah."
NO_DOORBELL_PAGE = f"{IBGDA}:1889: NULL value cannot allocate mlx5dv_devx_uar\n"


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (f"{HEAP}:1510: non-zero status: 2 cuMemCreate failed", "gpu-memory-too-full"),
        (f"{HEAP}:1510: non-zero status: 800 cuMemCreate failed", "imex-channel-missing"),
        (
            f"{HEAP}:90: non-zero status: 800 (not permitted) cuMemImportFromShareableHandle failed",
            "imex-domain-broken",
        ),
        (f"{HEAP}:1510: non-zero status: 1 cuMemCreate failed", "nvshmem-heap-not-created"),
        (f"{NO_DOORBELL_PAGE}{HEAP}:1510: non-zero status: 800 cuMemCreate failed", "imex-channel-missing"),
        (f"{NO_DOORBELL_PAGE}{IBGDA}:2900: non-zero status: 7 ibgda_create_rc failed on RC #9.", "uar-exhausted"),
        (f"{INIT}:1034: non-zero status: 28 nvshmem detect topo failed", "rdma-core-mismatch"),
        (f"{INIT}:1034: non-zero status: 7 nvshmem detect topo failed", "rdma-devices-not-in-container"),
        (f"{IBGDA}:90: NULL value mem registration failed. Reason: Bad address", "gpudirect-unavailable"),
        (f"{IBGDA}:90: NULL value mem registration failed. Reason: Cannot allocate memory", "memlock-limit"),
        (f"{IBGDA}:90: non-zero status: 7 IBGDA QP modify INIT->RTR failed: type RC", "peer-address-unroutable"),
        (f"{BOOTSTRAP}:socketStartConnect:9: socketStartConnect: exceeded timeouts (3)", "wrong-socket-interface"),
        (f"{WARN} Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory", "memlock-limit"),
        (f"{WARN} Call to ibv_modify_qp failed with 110 Connection timed out, on dev mlx5_2:1", "rails-not-connected"),
        (f"{WARN} Call to ibv_modify_qp failed with 22 Invalid argument, on dev mlx5_2:1", "peer-address-unroutable"),
        (f"{COMPLETION}IBV_WC_LOC_PROT_ERR(4) opcode=0", "pcie-acs-blocks-gpudirect"),
        (f"{COMPLETION}5 opcode=0\n{COMPLETION}12 opcode=0", "peer-address-unroutable"),
        (f"{WARN} NET/IB : mlx5_2:1 Got async event : port error\n{COMPLETION}12 opcode=0", "link-down-or-lossy"),
        ("n1:71:90 [3] transport/nvls.cc:254 NCCL WARN Cuda failure 1 'invalid argument'", "fabric-manager-fault"),
        (f"{WARN} Cuda failure 1 'invalid argument'", "nccl-cuda-call-failed"),
        (f"{WARN} Cuda failure 'operation not permitted when stream is capturing'", "host-waits-during-capture"),
        (f"{WARN} NET/OFI Request 0x7f00 completed with error. RC: 103. Error: 4126", "peer-process-died"),
        (f"{PYTORCH}Cuda failure 2 'out of memory'", "gpu-memory-too-full"),
        (f"{PYTORCH}Call to ibv_create_cq failed with error Cannot allocate memory", "memlock-limit"),
        (f"{PYTORCH}socketStartConnect: Connect to 172.17.0.2<4711> failed : No route", "wrong-socket-interface"),
        (f"{PYTORCH}Error while creating shared memory segment /dev/shm/nccl-a (size 9)", "nccl-shared-memory-failed"),
        (PYTORCH, "nccl-call-failed"),
        ("RuntimeError: NCCL exception (csrc/nccl.cu:80): 5 (GIN not supported.)", "nccl-has-no-gin-backend"),
        ("[nccl_ep jit] fatal dispatch JIT launch failure for ht_8: compile failed", "nccl-ep-jit-failed"),
        ("ImportError: /lib/libmlx5.so.1: version `MLX5_1.25' not found (required by a.so)", "rdma-core-mismatch"),
    ],
)
def test_the_status_on_the_line_and_the_lines_around_it_choose_the_cause(diagnose_text, log, cause):
    assert diagnose_text(log).causes[0].id == cause


@pytest.mark.parametrize(
    ("context", "causes"),
    [
        ("NVSHMEM v3.4.5", ["nvshmem-ah-uninitialised", "peer-address-unroutable"]),
        ("NVSHMEM v3.5.19", ["peer-address-unroutable"]),
    ],
)
def test_the_version_decides_whether_the_address_handle_bug_is_possible(diagnose_text, context, causes):
    assert [cause.id for cause in diagnose_text(f"{context}\n{NO_ADDRESS_HANDLE}").causes] == causes


@pytest.mark.parametrize(
    ("context", "support"),
    [
        (f"{INFO} NET/IB : Using [0]mlx5_0:1/RoCE [1]mlx5_1:1/RoCE [RO]; OOB eth0:10.0.0.1<0>", True),
        (f"{INFO} NET/IB : Using [0]mlx5_0:1/IB [1]mlx5_1:1/RoCE [RO]; OOB eth0:10.0.0.1<0>", False),
    ],
)
def test_the_network_is_known_only_if_all_ports_are_of_one_kind(diagnose_text, context, support):
    cause = diagnose_text(f"{context}\n{NO_ADDRESS_HANDLE}").causes[0]
    assert any("network is roce" in reason for reason in cause.supported_by) == support


def test_a_variable_that_nccl_reports_supports_a_cause(diagnose_text):
    log = f"{INFO} NCCL_CUMEM_ENABLE set by environment to 0.\n{WARN} Communicator does not support symmetric memory!"
    assert diagnose_text(log).summary.startswith("the likeliest cause is that NCCL_CUMEM_ENABLE=0 or")


@pytest.mark.parametrize(("nic", "first"), [("bnxt_re0", "nic-lacks-ibgda"), ("ibp24s0", "nic-name-filtered")])
def test_the_name_of_a_skipped_nic_tells_whether_a_prefix_can_help(diagnose_text, nic, first):
    log = f"WARN: device {nic} is not supported (expected HCA interface: mlx5). Skipping..."
    assert diagnose_text(log).warnings[0].id == first


HEALTHY_NCCL = f"""
libibverbs: Warning: couldn't load driver 'libvmw_pvrdma-rdmav34.so': cannot open shared object file
{INFO} NCCL version 2.30.7+cuda13.0
{INFO} NET/Plugin: Could not find: libnccl-net.so
{WARN} NET/OFI Failed to initialize rdma protocol
{WARN} NET/OFI aws-ofi-nccl initialization failed
{WARN} Call to ibv_open_device failed
{WARN} NET/IB : Unable to open device mlx5_8
{INFO} NET/IB : Using [0]mlx5_0:1/IB [RO]; OOB eth0:10.0.0.1<0>
{INFO} misc/alloc.h:90 Cuda failure 801 'operation not supported'
{INFO} Call to ibv_modify_qp failed with 110 Connection timed out, on dev mlx5_0:1, retrying 1/35 after 100 msec
{INFO} socketPollConnect: connect to 10.0.0.2<4711> returned Connection refused, retrying (1/34) after sleep
{INFO} Call to ibv_query_ece not supported
{INFO} Unable to use GIN: Peermem is not supported, nor DMA-BUF.
{INFO} comm 0x5500 rank 3 nRanks 16 nNodes 2 localRanks 8 localRank 3 MNNVL 0
{WARN} NET/IB : mlx5_0:1 Got non-fatal async event: client reregistration(17)
{INFO} ncclCommInitRank comm 0x5500 rank 3 nranks 16 cudaDev 3 - Init COMPLETE
[nccl_ep jit] pid=71 compiled ht_dispatch
"""
HEALTHY_NVSHMEM = f"""
NVSHMEM v3.4.5
{BOOTSTRAP}:ncclFindInterfaces:9: NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME set by environment to eth0
{BOOTSTRAP}:socketStartConnect:9: Call to connect returned Connection refused, retrying
/b/nvshmem/src/modules/bootstrap/uid/bootstrap_uid.cpp:bootstrap_uid_init:9: rank 0 nranks 2 - DONE
n1:71:71 [0] NVSHMEM INFO nvshmemi_common_init failed, continuing
n1:71:71 [0] NVSHMEM INFO init failed for remote transport: ibrc
n1:71:71 [0] /b/src/host/transport/transport.cpp:95 NVSHMEM WARN P2P access was disabled in the environment
{IBGDA} 3590 Enumerated IB devices in the system - device id=0 (of 9), name=mlx5_0, num_ports=1
WARN: device irdma0 is not supported (expected HCA interface: mlx5). Skipping...
{IBGDA} 3700 NIC handler will be GPU.
n1:71:71 [0] {INIT}:9 NVSHMEM WARN Proxy thread shares a core with the main PE, performance may be impacted
WARN: ibv_dealloc_pd failed for device 0.
"""


@pytest.mark.parametrize("log", [HEALTHY_NCCL, HEALTHY_NVSHMEM], ids=["nccl", "nvshmem"])
def test_a_healthy_debug_log_gets_no_cause(diagnose_text, log):
    diagnosis = diagnose_text(log)
    assert (diagnosis.verdict, diagnosis.causes) == ("warnings", ())


def test_the_usual_warnings_of_nccl_do_not_explain_a_later_timeout(diagnose_text):
    log = f"{HEALTHY_NCCL}[rank3]: Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)"
    assert diagnose_text(log).causes[0].where == f"run.log:{len(log.splitlines())}"
