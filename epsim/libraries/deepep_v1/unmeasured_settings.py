"""The settings of DeepEP V1 that change its times, and that the calibration's measurements do not cover."""

from collections.abc import Iterator

from epsim.formats.calibration import CONVERTED
from epsim.libraries.deepep_v1.kernel_config import PHASES, chunk_config, kernel_path, stated_chunks
from epsim.libraries.deepep_v1.options_and_features import V1Job

_USUAL_CHUNK_TOKENS = range(4, 33)
"""The chunk sizes that DeepEP's own benchmark tries for dispatch within a node."""
_SMALLEST_USUAL_RING_TOKENS = 64


def why_extrapolated(job: V1Job) -> Iterator[str]:
    path, shares_gpu = kernel_path(job), job.topology.ranks_share_gpu
    if shares_gpu and path in ("internode", "pcie"):
        yield "with ranks sharing a GPU, only the kernels for one node were measured"
    if job.workload.dispatch_dtype == "nvfp4":
        yield "no measurement has this library's cast to NVFP4"
    if path != "intranode":
        return
    if job.calibration.fitted_on[-1:] == (CONVERTED,):
        yield "the calibration was fitted before epsim modelled these kernels' warps, so run `epsim calibrate` again"
    stated = [chunk_config(job, phase) for phase in PHASES if stated_chunks(job, phase)]
    if not shares_gpu and any(
        each.nvl_send not in _USUAL_CHUNK_TOKENS or each.nvl_recv < _SMALLEST_USUAL_RING_TOKENS for each in stated
    ):
        yield "the cost of such chunks or rings was measured only with all ranks on one GPU"
