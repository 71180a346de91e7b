"""The `epsim build` and `epsim fetch` commands, which compile the kernels and download what they are built against."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from epsim.cli.options import Json, print_json, scenario_from_arguments

CudaMajor = Annotated[
    int | None,
    Option(help="The CUDA major version, 12 or 13. The default is that of the installed wheels, or else 13."),
]


def build(
    arch: Annotated[str, Option(help="The GPU architecture to compile for.")] = "sm_90",
    nvshmem: Annotated[
        str | None, Option(help="The NVSHMEM version, or `none` to use CUDA IPC. The default is the installed version.")
    ] = None,
    nccl: Annotated[
        str | None, Option(help="Also build epsim's Engram fetch kernel against this NCCL version's headers.")
    ] = None,
    engram: Annotated[
        str | None,
        Option(metavar="SCENARIO", help="Also build the library's own Engram kernels for this scenario's cases."),
    ] = None,
    cuda: CudaMajor = None,
    as_json: Json = False,
) -> None:
    """Compile the CUDA kernels and the software NIC into the cache. This needs nvcc and NVIDIA's wheels, but no GPU."""
    from epsim.backends.gpu.engram.compile_fetch import build_engram
    from epsim.backends.gpu.toolchain import compile_kernels, vendor_wheels

    nccl_wheel = vendor_wheels.find("nccl", nccl, cuda) if nccl else None
    nvshmem_wheel = (
        None if nvshmem == "none" else vendor_wheels.find("nvshmem", nvshmem or vendor_wheels.default_nvshmem(), cuda)
    )
    engram_libraries = _build_installed_fetches(engram, arch, cuda) if engram else []
    artifacts = [compile_kernels.build(arch, nvshmem_wheel, cuda_major=cuda)]
    if nccl_wheel:
        artifacts.append(build_engram(arch, nccl_wheel))
    artifacts += [*engram_libraries, compile_kernels.build_nic(None, cuda_major=cuda)]
    if nvshmem_wheel:
        artifacts.append(compile_kernels.build_nic(nvshmem_wheel, cuda_major=cuda))
    _print_paths("artifacts", list(map(str, artifacts)), as_json)


def _build_installed_fetches(name: str, arch: str, cuda_major: int | None) -> list[Path]:
    """Compiles the library's own kernels for each Engram case that they can follow."""
    from epsim._util.errors import InputError
    from epsim.backends.gpu.engram.compile_fetch import build_engram
    from epsim.backends.gpu.engram.observe_fetch import fetch_pattern
    from epsim.backends.gpu.toolchain import vendor_wheels
    from epsim.inputs.resolve import resolve

    scenario = scenario_from_arguments(name, None)
    jobs = [resolve(case) for case in scenario.cases().values() or [scenario] if case.workload.mode == "engram"]
    libraries = []
    for job in jobs:
        installed = fetch_pattern(job, orders_rdma_writes=job.topology.gpu.orders_rdma_writes).installed
        if not installed.why_unsupported:
            libraries.append(build_engram(arch, vendor_wheels.find("nccl", str(job.stack.nccl), cuda_major), installed))
    if not libraries:
        raise InputError(f"--engram {name}: the scenario has no Engram fetch that its library's own kernels can run.")
    return list(dict.fromkeys(libraries))


def fetch(
    versions: Annotated[
        list[str], Argument(metavar="NAME==VERSION...", help="The versions, such as nccl==2.32.3 deepep==2.1.0.")
    ],
    cuda: CudaMajor = None,
    as_json: Json = False,
) -> None:
    """Download versions of NCCL, NVSHMEM or DeepEP's headers into the cache with pip, without installing them.

    A scenario that names one of these versions then uses it on the GPU.
    """
    from epsim.backends.gpu.toolchain import library_headers, vendor_wheels

    known = {*vendor_wheels.NAMES, *(wheel.name for wheel in library_headers.known_wheels())}
    folders = []
    for name, _, version in (requirement.lower().partition("==") for requirement in versions):
        vendor_wheels.check_name(name, sorted(known))
        if name in vendor_wheels.NAMES:
            folders.append(vendor_wheels.fetch(name, version, cuda).root)
        else:
            folders.append(library_headers.fetch(library_headers.select_wheel(name, version)))
    _print_paths("folders", list(map(str, folders)), as_json)


def _print_paths(json_key: str, paths: list[str], as_json: bool) -> None:
    from epsim._util.write_output import write_stdout

    if as_json:
        print_json({json_key: paths})
    else:
        write_stdout("\n".join(paths))
