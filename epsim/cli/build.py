"""`epsim build`."""

from typing import Annotated

from typer import Option

from epsim.cli.options import Json, print_json


def build(arch: Annotated[str, Option(help="The GPU architecture.")] = "sm_90", as_json: Json = False) -> None:
    """Compile the CUDA kernels into the cache. Needs nvcc and the NVSHMEM wheel, and no GPU."""
    from epsim import gpu

    artifacts = [str(path) for path in gpu.build(arch)]
    if as_json:
        print_json({"artifacts": artifacts})
    else:
        print(*artifacts, sep="\n")
