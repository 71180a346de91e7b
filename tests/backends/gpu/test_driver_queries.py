"""Tests GPU detection against a fake driver that takes and returns cuda-bindings' real enums and structs."""

import ctypes
import sys
import types
import uuid

import pytest

from epsim._util.errors import UnavailableError
from epsim.backends.gpu import detect, driver_queries, machine

UUID = uuid.UUID("00112233-4455-6677-8899-aabbccddeeff")
GRANULARITY_BYTES = 2**22


@pytest.fixture
def libcuda(monkeypatch):
    """Replaces the driver library that is loaded with ctypes. Every attribute's value is its own number."""

    def get_attribute(value, attribute, _device):
        value._obj.value = attribute
        return 0

    def get_error_string(_status, reason):
        reason._obj.value = b"no CUDA-capable device is detected"

    fake = types.SimpleNamespace(
        cuInit=lambda _flags: 0, cuDeviceGetAttribute=get_attribute, cuGetErrorString=get_error_string
    )
    load = ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda name, **kwargs: fake if name == "libcuda.so.1" else load(name, **kwargs))
    return fake


@pytest.fixture
def no_cuda_bindings(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)


@pytest.fixture
def real():
    return pytest.importorskip("cuda.bindings.driver")


@pytest.fixture
def driver(real, libcuda, monkeypatch):
    """Replaces `cuda.bindings.driver` with one that sees one H100. It has none of the real module's functions."""
    success, enum = real.CUresult.CUDA_SUCCESS, real.CUdevice_attribute
    device_uuid = real.CUuuid()
    ctypes.memmove(device_uuid.getPtr(), UUID.bytes, len(UUID.bytes))
    fake = types.SimpleNamespace(**{name: value for name, value in vars(real).items() if name.startswith("CU")})
    fake.attributes = {
        enum.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: 9,
        enum.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: 0,
        enum.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: 132,
        enum.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING: 100,
        enum.CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED: 1,
    }
    fake.released = []
    functions = {
        "cuInit": lambda _flags: (success,),
        "cuDriverGetVersion": lambda: (success, 12080),
        "cuDeviceGetCount": lambda: (success, 1),
        "cuDeviceGetName": lambda length, _device: (success, b"NVIDIA H100\0".ljust(length)),
        "cuDeviceGetUuid": lambda _device: (success, device_uuid),
        "cuDeviceTotalMem": lambda _device: (success, 80 * 2**30),
        "cuDeviceGetAttribute": lambda attribute, _device: (success, fake.attributes[attribute]),
        "cuGetErrorString": lambda status: (success, status.name.encode()),
        "cuMemGetAllocationGranularity": lambda _properties, _option: (success, GRANULARITY_BYTES),
        "cuMemCreate": lambda _size, _properties, _flags: (success, real.CUmemGenericAllocationHandle(7)),
        "cuMemRelease": lambda handle: fake.released.append(int(handle)) or (success,),
    }
    assert functions.keys() <= vars(real).keys()
    vars(fake).update(functions)
    monkeypatch.setattr("cuda.bindings.driver", fake)
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", fake)
    return fake


@pytest.fixture
def no_driver(monkeypatch, tmp_path):
    monkeypatch.setattr(driver_queries, "_DRIVER_LIBRARY", str(tmp_path / "libcuda.so.1"))


def test_a_missing_driver_is_reported_as_no_gpu(no_driver):
    with pytest.raises(UnavailableError, match=r"^No GPU: .*no NVIDIA driver"):
        detect.__wrapped__()


def test_a_missing_driver_is_reported_before_missing_cuda_bindings(no_driver, no_cuda_bindings):
    with pytest.raises(UnavailableError, match=r"^No GPU: .*no NVIDIA driver"):
        detect.__wrapped__()


def test_a_driver_without_a_gpu_is_reported_before_missing_cuda_bindings(libcuda, no_cuda_bindings):
    libcuda.cuInit = lambda _flags: 100
    with pytest.raises(UnavailableError, match=r"^No GPU: cuInit returned 100 \(no CUDA-capable device"):
        detect.__wrapped__()


def test_a_gpu_without_cuda_bindings_names_the_extra(libcuda, no_cuda_bindings):
    with pytest.raises(UnavailableError, match=r"needs cuda-bindings.*\[cu13\]"):
        detect.__wrapped__()


def test_the_probe_reads_attributes_without_cuda_bindings(libcuda, no_cuda_bindings):
    reader = driver_queries.AttributeReader()
    assert (reader.num_sms(), reader.orders_rdma_writes()) == (16, True)  # The attributes are numbers 16 and 118.


def test_the_constants_of_the_probe_match_cuda_bindings(real):
    for name, number in driver_queries.ATTRIBUTE_IDS.items():
        assert number == getattr(real.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    for_owner = real.CUGPUDirectRDMAWritesOrdering.CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER
    assert for_owner == driver_queries.ORDERS_WRITES_FOR_OWNER


def test_detect_describes_the_gpu(driver, monkeypatch):
    monkeypatch.setattr(machine.importlib.util, "find_spec", lambda _name: "torch is installed")
    found = detect.__wrapped__()
    assert (found.gpu_name, found.num_gpus, found.gpu_uuids) == ("NVIDIA H100", 1, (f"GPU-{UUID}",))
    assert (found.arch, found.num_sms, found.memory_bytes, found.cuda_driver) == ("sm_90", 132, 80 * 2**30, "12.8")
    assert found.orders_rdma_writes is True


@pytest.mark.parametrize(("ordering", "is_ordered"), [(0, False), (100, True), (200, True)])
def test_rdma_writes_are_ordered_from_the_owner_level_up(driver, ordering, is_ordered):
    driver.attributes[driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING] = ordering
    assert driver_queries.DriverApi().orders_rdma_writes() is is_ordered


def test_cuda_bindings_12_is_asked_for_the_second_version_of_the_uuid(driver):
    driver.cuDeviceGetUuid_v2, driver.cuDeviceGetUuid = driver.cuDeviceGetUuid, None
    assert driver_queries.DriverApi().device_uuid(0) == f"GPU-{UUID}"


def test_a_failed_call_gives_the_status_and_its_text(driver):
    driver.cuDeviceGetCount = lambda: (driver.CUresult.CUDA_ERROR_NO_DEVICE, None)
    with pytest.raises(UnavailableError, match=r"cuDeviceGetCount returned 100 \(CUDA_ERROR_NO_DEVICE\)"):
        detect.__wrapped__()


def test_a_function_that_the_driver_lacks_is_reported(driver):
    def missing():
        raise RuntimeError('Function "cuDeviceGetCount" not found')

    driver.cuDeviceGetCount = missing
    with pytest.raises(UnavailableError, match="cuda-bindings could not call cuDeviceGetCount"):
        detect.__wrapped__()


def test_a_fabric_allocation_that_works_is_freed(driver):
    requests, create = [], driver.cuMemCreate
    driver.cuMemCreate = lambda *args: requests.append(args) or create(*args)
    assert driver_queries.DriverApi().try_fabric_handle(3) is None
    [(size_bytes, properties, flags)] = requests
    assert (size_bytes, flags, driver.released) == (GRANULARITY_BYTES, 0, [7])
    assert properties.type.name == "CU_MEM_ALLOCATION_TYPE_PINNED"
    assert properties.requestedHandleTypes == driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_FABRIC
    assert (properties.location.type.name, properties.location.id) == ("CU_MEM_LOCATION_TYPE_DEVICE", 3)


def test_a_refused_fabric_handle_gives_the_error_of_cumemcreate(driver):
    def refuse(size_bytes, *_):
        assert size_bytes > 0
        return driver.CUresult.CUDA_ERROR_NOT_PERMITTED, None

    driver.cuMemGetAllocationGranularity = lambda *_: (driver.CUresult.CUDA_ERROR_NOT_SUPPORTED, None)
    driver.cuMemCreate = refuse
    assert driver_queries.DriverApi().try_fabric_handle(0) == (
        "cuMemCreate with a fabric handle returned 800 (CUDA_ERROR_NOT_PERMITTED), "
        "where HANDLE_TYPE_FABRIC_SUPPORTED reads 1"
    )
    assert driver.released == []
