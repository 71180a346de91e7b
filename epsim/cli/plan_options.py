"""The options of `epsim plan`, in the groups in which its help shows them."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

_Search = partial(Option, rich_help_panel="What to compare")
_Serving = partial(Option, rich_help_panel="How the model is served")
_Demand = partial(Option, rich_help_panel="Sizing for a demand")
_Output = partial(Option, rich_help_panel="What to show")
_TIMES = "[TOPOLOGY=]US[@BATCH],..."

Model = Annotated[str, _Search(help="A model preset, or a Hugging Face config.json.")]
Topologies = Annotated[list[str], _Search(metavar="NAME,...", help="The topologies to compare, as presets or files.")]
Gpus = Annotated[int | None, _Search(help="The GPU budget. The default is the largest --ep.")]
Prices = Annotated[list[str] | None, _Search(metavar="[TOPOLOGY=]PRICE", help="The price per GPU-hour.")]
Currency = Annotated[str, _Search(help="The symbol or the code of the prices' currency.")]
Target = Annotated[
    float | None, _Search(help="The longest acceptable time per output token (TPOT), or in prefill the longest step.")
]
Batches = Annotated[
    list[str] | None,
    _Search(
        metavar="N,...",
        help="Batches to report on: requests per GPU in decode (by default 128), or tokens per GPU (by default 4096).",
    ),
]
MaxBatch = Annotated[int | None, _Search(help="The batch per GPU at which the search for the best one stops.")]
EpSizes = Annotated[
    list[str] | None, _Search(metavar="N,...", help="The EP sizes to try. By default they follow from --gpus.")
]
Libraries = Annotated[list[str] | None, _Search(metavar="NAME,...", help="The libraries to try. The default is all.")]
Mode = Annotated[str | None, _Search(help="Try only this mode: normal or low_latency.")]

PhaseName = Annotated[
    str | None, _Serving(help="decode, prefill or training. By default a batch of 2,048 or more is a prefill.")
]
Context = Annotated[
    int | None,
    _Serving(help="The mean tokens of KV cache per request, or in prefill the prompt's length. The default is 2048."),
]
Weights = Annotated[
    list[str] | None,
    _Serving(
        metavar="[TOPOLOGY=]FORMAT", help="bf16, fp8, nvfp4 or mxfp4. The default is fp8, or a 4-bit checkpoint's own."
    ),
]
WeightBits = Annotated[int | None, _Serving(help="The number of bits per expert weight, in place of --weights.")]
KvDtype = Annotated[list[str] | None, _Serving(metavar="[TOPOLOGY=]FORMAT", help="bf16, which is the default, or fp8.")]
AttentionTp = Annotated[
    list[str] | None,
    _Serving(metavar="[TOPOLOGY=]N", help="The GPUs that split the attention heads. The default is 1."),
]
DraftTokens = Annotated[int, _Serving(help="The tokens that multi-token prediction drafts per step.")]
Accepted = Annotated[float | None, _Serving(help="The mean tokens gained per step, counting the ordinary one.")]
Overlap = Annotated[bool, _Serving(help="Whether your framework may overlap communication with compute.")]
Framework = Annotated[str, _Serving(help="The framework whose overlap is simulated: sglang or vllm.")]
AttentionTimes = Annotated[
    list[str] | None,
    _Serving(metavar=_TIMES, help="Your own time for one layer's attention, such as h100-ib=210@32,420@128."),
]
ExpertTimes = Annotated[list[str] | None, _Serving(metavar=_TIMES, help="Your own time for one layer's experts.")]
CommunicationOnly = Annotated[
    bool, _Serving("--communication-only", help="Leave out compute. The times are floors, with no ranking or cost.")
]
Reserve = Annotated[
    float | None, _Serving(help="The least memory per GPU to keep for everything but the experts and the buffers.")
]

RequestRate = Annotated[float | None, _Demand(help="The peak number of requests per second.")]
InputTokens = Annotated[int | None, _Demand(help="The mean length of a prompt.")]
OutputTokens = Annotated[int | None, _Demand(help="The mean length of an answer.")]
FirstTokenTarget = Annotated[float | None, _Demand(help="The longest acceptable time to the first token (TTFT).")]

Verbose = Annotated[bool, _Output("--verbose", "-v", help="Also show every EP size, the failures and the notes.")]
AllLibraries = Annotated[bool, _Output("--all", help="Show every library, and not only the best for each EP size.")]
Memory = Annotated[bool, _Output("--memory", help="Also show memory use, and the largest max_tokens that works.")]
TraceFile = Annotated[
    Path | None, _Output(help="Write three layers of the first row, with their overlap, for Perfetto.")
]
