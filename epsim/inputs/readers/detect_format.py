"""Tells what a file holds from its content, whatever it is called."""

import re
from collections.abc import Sequence
from pathlib import Path

from epsim._util.errors import InputError
from epsim._util.files import MAX_FILE_BYTES, exists, expanded, read_blocks, read_pasted
from epsim.formats.validation import error_context
from epsim.inputs.readers.benchmark_log import Benchmark, read_benchmark
from epsim.inputs.readers.cluster_inventory import ClusterInventory
from epsim.inputs.readers.cluster_listings import combined, read_listings
from epsim.inputs.readers.expert_load import read_experts
from epsim.inputs.readers.measurement_table import Measurement, read_measurements
from epsim.inputs.readers.model_config import ModelConfig, read_config
from epsim.inputs.readers.torch_file import is_torch_file
from epsim.job.workload.expert_load import ExpertLoad, ExpertMap

Content = ClusterInventory | ModelConfig | ExpertLoad | ExpertMap | Benchmark | list[Measurement]

_EXPERTS = re.compile(
    r'"(?:logical_count|physical_to_logical_map|layer_list|topk_ids|topk_idx)"|\A[^\[{]*^[ \t]*\[\s*(?:\[|[\d.]+\s*,)',
    re.MULTILINE,
)
_MODEL = re.compile(r'"(?:hidden_size|d_model|architectures|model_type)"\s*:')
_MEASUREMENTS = re.compile(r"measured[_ -]us", re.IGNORECASE)


def read_any(paths: Sequence[Path]) -> Content | None:
    """Several files are the listings of one cluster, or the logs of one run. None if the format is not known."""
    contents = [_read(path) for path in paths]
    if len(contents) == 1:
        return contents[0]
    if all(isinstance(content, Benchmark) for content in contents):
        return read_benchmark(paths)
    for path, content in zip(paths, contents, strict=True):
        if not isinstance(content, ClusterInventory):
            raise InputError(f"{path}: only a cluster's listings, or one benchmark's logs, can be read together")
    return combined(content for content in contents if isinstance(content, ClusterInventory))


def _read(path: Path) -> Content | None:
    if exists(path / "config.json"):
        return read_config(path)
    if is_torch_file(path):
        return read_experts(path)
    # Only a log may be longer than the limit, and its first block is enough to refuse any other file.
    is_long = exists(path) and expanded(path).stat().st_size > MAX_FILE_BYTES
    text = next(read_blocks(path))[1] if is_long else read_pasted(path)
    if (benchmark := read_benchmark([path])).test:
        return benchmark
    with error_context(path):
        if inventory := read_listings(read_pasted(path) if is_long and read_listings(text) else text):
            return inventory
    if benchmark.notes:
        raise InputError(f"{benchmark.notes[0]}; there is no whole one")
    for pattern, read in ((_EXPERTS, read_experts), (_MODEL, read_config), (_MEASUREMENTS, read_measurements)):
        if pattern.search(text):
            return read(path)
    return None
