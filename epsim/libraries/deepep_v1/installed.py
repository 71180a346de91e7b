"""How the GPU backend finds and runs an installed DeepEP V1, whether built from source or from SGLang's wheel."""

from dataclasses import astuple
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from epsim._util.errors import UnavailableError
from epsim.libraries.deepep_v1 import kernel_config
from epsim.libraries.deepep_v1.installed_features import installed_settings
from epsim.libraries.deepep_v1.options_and_features import V1Job
from epsim.libraries.installed_library import InstalledLibrary
from epsim.libraries.shared import nvshmem

HOW_TO_INSTALL = (
    "Run `pip install sgl-deep-ep`, which brings the torch that it was built for, or build "
    "https://github.com/deepseek-ai/DeepEP against this torch."
)


def locate() -> tuple[Path, Path]:
    """Returns the folder of the `deep_ep` package, and its compiled module. Raises `UnavailableError` without them."""
    package = find_spec("deep_ep")
    if not (package and package.origin):
        if find_spec("deep_ep_v25"):
            raise UnavailableError(
                f"Only sgl-deep-ep-v25 is installed, and DeepEP 2.5 has no V1 Buffer. {HOW_TO_INSTALL}"
            )
        raise UnavailableError(f"DeepEP is not installed. {HOW_TO_INSTALL}")
    folder = Path(package.origin).parent
    if inside := sorted(folder.glob("_C*.so")):
        return folder, inside[0]
    if (beside := find_spec("deep_ep_cpp")) and beside.origin:
        return folder, Path(beside.origin)
    raise UnavailableError(f"The DeepEP in {folder} has no compiled module. {HOW_TO_INSTALL}")


def _adapter_options(job: V1Job) -> dict[str, Any]:
    return {
        # A phase with no stated chunks takes DeepEP's own default.
        "chunks": {
            phase: kernel_config.stated_chunks(job, phase) and astuple(kernel_config.requested_chunks(job, phase))
            for phase in kernel_config.PHASES
        },
        "qp_depth": nvshmem.rounded_qp_depth(job),
        "nvshmem": str(job.stack.nvshmem) if job.features.built_with_nvshmem else None,
    }


def _why_unsupported(job: V1Job) -> str | None:
    if not job.options.allow_nvlink_for_normal_mode and job.workload.mode == "normal":
        return "the adapter does not call the PCIe kernels of DeepEP's hybrid-ep branch"
    if job.features.fills_new_tensors or not job.features.caller_checks_sm90:
        return "the adapter is the caller, and does not follow fills_new_tensors or caller_checks_sm90"
    unsupported = [name for name in ("use_logfmt", "zero_copy") if getattr(job.options, name)]
    return f"the adapter does not pass {unsupported[0]} to DeepEP" if unsupported else None


INSTALLED = InstalledLibrary(
    adapter="epsim.libraries.deepep_v1.adapter:DeepEpV1",
    find=lambda: installed_settings(*locate()),
    adapter_options=_adapter_options,
    why_unsupported=_why_unsupported,
    takes_software_nic=True,
    failures_needing_real_hosts=(
        *("ipc-handle-across-hosts", "mnnvl-without-imex", "no-peer-access", "peer-needs-rdma", "peermem-not-detected"),
    ),
    emulated_features=("atomic_signals",),
)
