"""Builds MORI-EP's protocol from the programs of the job's kernel type."""

from epsim.libraries.mori import kernel_config
from epsim.libraries.mori.internode_dispatch_combine import InterNodeV1Programs
from epsim.libraries.mori.intranode_dispatch_combine import MoriIntraNodePrograms
from epsim.libraries.mori.options_and_features import MoriJob
from epsim.libraries.shared.token_areas import combine_call, dispatch_call
from epsim.protocol import Protocol, World

_FIXES = {
    "out-of-bounds": "Raise max_tokens (max_num_inp_token_per_rank) to the most tokens that any rank sends in one call,"
    " and leave max_total_recv_tokens at 0. MORI does not check, and overwrites the next buffer in its heap."
}


def build_protocol(job: MoriJob, world: World) -> Protocol:
    programs = (InterNodeV1Programs if kernel_config.is_internode(job) else MoriIntraNodePrograms)(job, world)
    calls = [dispatch_call(programs.dispatch, programs.copies), combine_call(programs.combine, programs.copies)]
    return Protocol(calls, _FIXES)
