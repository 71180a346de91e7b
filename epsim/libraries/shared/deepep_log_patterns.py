"""The wording that DeepEP V1, DeepEP V2 and their branches have in common in timeouts and failed checks."""

import re

from epsim.libraries.log_patterns import Explanation, KnownMessage, TimeoutCause
from epsim.libraries.shared.nvshmem_log_patterns import GID_CHECK, GID_FIX

PACKAGE_NAMES = ("deep_ep", "deepep")
FAILED_CHECKS = (r"Assertion (?:error|exception|failed)", r"CUDA (?:error|\w+ exception)", "compilation failed")
IGNORED_TIMEOUT_FIELDS = r", (?:channel|head|tail|start|end|waiting|expect|expected|local_expert_idx):? -?\d+"
_FIELD = r"\b([A-Za-z][\w -]{0,24}?)(?::| =)? (\d{1,9})(?:/(\d{1,9}))?(?![\d.])"

INVALID_ARGUMENT = KnownMessage(
    texts=("'invalid argument'",),
    role="secondary",
    explanation=Explanation(
        id="cuda-call-refused",
        message="CUDA refused one of the library's calls; only the file and line in the error tell which",
        check="Open that line in the source of your build. In Buffer.sync, the call opens a peer's memory handle.",
        fix="Check that the ranks of a node see each other's GPUs, and share IPC and PID namespaces.",
    ),
)

CREDIT_STARVED = TimeoutCause(
    Explanation(
        id="credit-starved",
        message="a sender waits for room in a ring that its receiver never frees",
        check="The run fails with certain chunk sizes, and passes with the default Config.",
        fix="",
    ),
    kind="flow_control",
)

RDMA_NOT_DELIVERED = TimeoutCause(
    Explanation(
        id="rdma-not-delivered",
        message="the QPs connected, but writes between nodes do not arrive",
        check=f"The run fails at the first call across nodes, and one node alone works. {GID_CHECK}",
        fix=f"{GID_FIX} Match NVSHMEM_IB_TRAFFIC_CLASS to the lossless class.",
    ),
    kind="network",
)


def kernel_timeout_regex(first_words: str) -> str:
    """Returns a pattern for "DeepEP <step> timeout", where the step's name starts with a match of `first_words`.

    Servers also print "DeepEP" and "timeout" among their settings, so the pattern checks what follows the word too.
    """
    return rf"DeepEP (?:{first_words})[\w ()-]{{0,50}}? timeout(?=,| \(|\W*$)"


def read_timeout_fields(message: str) -> dict[str, int]:
    """Returns the numbers in a timeout message by their names in lower case, such as {"rank": 3, "src nvl": 1}.

    "scale-up: 1/8" gives both "scaleup" and "scaleup size". If a name is repeated, its first value is kept.
    """
    fields: dict[str, int] = {}
    message = message.replace("timeout,", ",").replace("failed:", ",").replace("scale-", "scale")
    for printed_name, value, size in re.findall(_FIELD, message):
        name = printed_name.strip().lower()
        fields.setdefault(name, int(value))
        if size:
            fields.setdefault(f"{name} size", int(size))
    return fields
