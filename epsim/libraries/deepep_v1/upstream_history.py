"""Which of the checks that upstream added or removed between v1.2.1 and 2.0 a build has.

That history is linear, so a build of 1.2.1 that has a feature's commit also has all the commits before it.
"""

from epsim.libraries.deepep_v1.options_and_features import V1Job


def includes_73b6ea4(job: V1Job) -> bool:
    """Returns whether the build has the commits up to 73b6ea4, which added hidden size 3072.

    They add the kernels for 3, 6 and 12 nodes (c939644 and e02e4d2), the check on the QP depth (d981409) and the checks
    on large buffers (4623c67), and they reformat the assertions (79bbb54).
    """
    return job.stack.version.major >= 2 or job.features.has_hidden_3072


def allows_worst_tokens_across_nodes(job: V1Job) -> bool:
    """Returns whether the build has 92fe2de, the next commit after the one that added `use_fabric`. 2.1.0 lacks it."""
    return job.stack.version.major < 2 and job.features.has_use_fabric
