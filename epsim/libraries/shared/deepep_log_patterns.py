"""The wording that DeepEP V1, DeepEP V2 and their branches have in common in timeouts and failed checks."""

import re

FAILED_CHECKS = (
    r"Assertion (?:error|exception|failed)",
    r"Failed: CU(?:DA)? error|CUDA \w+ exception|CU(?:DA)? error encountered",
    "compilation failed",
)
TIMEOUT_CAUSES = ("rdma-not-delivered",)
IGNORED_TIMEOUT_FIELDS = r", (?:channel|head|tail|start|end|waiting|expect|expected|local_expert_idx):? -?\d+"
_FIELD = r"\b([A-Za-z][\w -]{0,24}?)(?::| =)? (\d{1,9})(?:/(\d{1,9}))?(?![\d.])"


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
