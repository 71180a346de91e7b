"""`epsim build` and `epsim fetch`."""

from typing import Annotated

from typer import Argument, Option

from epsim.cli.options import Json, print_json

Cuda = Annotated[int | None, Option(help="12 or 13. By default, that of the installed wheels, or else 13.")]


def build(
    arch: Annotated[str, Option(help="The GPU architecture.")] = "sm_90",
    nvshmem: Annotated[
        str | None, Option(help="A version, or none for the build over CUDA IPC. By default, the installed one.")
    ] = None,
    nccl: Annotated[str | None, Option(help="Also build the Engram fetch against this version's headers.")] = None,
    cuda: Cuda = None,
    as_json: Json = False,
) -> None:
    """Compile the CUDA kernels into the cache. Needs nvcc and the vendors' wheels, and no GPU."""
    from epsim.backends.gpu.toolchain import compile_kernels, vendor_wheels

    nccl_wheel = vendor_wheels.find("nccl", nccl, cuda) if nccl else None
    nvshmem_wheel = (
        None if nvshmem == "none" else vendor_wheels.find("nvshmem", nvshmem or vendor_wheels.default_nvshmem(), cuda)
    )
    artifacts = [compile_kernels.build(arch, nvshmem_wheel, cuda_major=cuda)]
    artifacts += [compile_kernels.build_engram(arch, nccl_wheel)] if nccl_wheel else []
    _print("artifacts", list(map(str, artifacts)), as_json)


def fetch(
    versions: Annotated[list[str], Argument(metavar="NAME==VERSION...", help="Such as nccl==2.32.3 nvshmem==3.8.0.")],
    cuda: Cuda = None,
    as_json: Json = False,
) -> None:
    """Download NCCL or NVSHMEM versions into the cache with pip, for scenarios that name them. Installs nothing."""
    from epsim.backends.gpu.toolchain import vendor_wheels

    requirements = [requirement.lower().partition("==") for requirement in versions]
    _print(
        "folders", [str(vendor_wheels.fetch(name, version, cuda).root) for name, _, version in requirements], as_json
    )


def _print(key: str, paths: list[str], as_json: bool) -> None:
    from epsim._util.files import write_stdout

    if as_json:
        print_json({key: paths})
    else:
        write_stdout("\n".join(paths))
