"""Detects a file's format from its content, whatever its name is, and calls the reader for that format."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from epsim._util.errors import InputError
from epsim._util.input_files import content_bytes
from epsim._util.log_files import read_log_blocks
from epsim._util.pasted_output import read_pasted_output
from epsim._util.text_files import MAX_FILE_BYTES
from epsim._util.user_paths import path_exists
from epsim.formats.validation import error_context
from epsim.inputs.readers.benchmark_log import BenchmarkLog, read_benchmark
from epsim.inputs.readers.cluster_inventory import ClusterInventory
from epsim.inputs.readers.cluster_listings import merge_inventories, read_listings
from epsim.inputs.readers.compute_tables import MeasuredTable, read_measured_table
from epsim.inputs.readers.expert_load_and_placement import read_load_or_placement
from epsim.inputs.readers.model_config import ModelConfig, read_model_config
from epsim.inputs.readers.nccl_tests import read_nccl_tests
from epsim.inputs.readers.nccl_tests_run import CollectiveRun
from epsim.inputs.readers.torch_file import is_torch_file
from epsim.job.workload.expert_load import ExpertLoad, ExpertMap

FileContent = (
    ClusterInventory | ModelConfig | ExpertLoad | ExpertMap | BenchmarkLog | MeasuredTable | list[CollectiveRun]
)

# Matches: "logical_count"
_EXPERT_KEY = r'"(?:logical_count|physical_to_logical_map|layer_list|topk_ids|topk_idx)"'
# Matches the start of [[3, 1], [2, 2]] or [3, 1], if it begins a line and is the text's first bracket or brace.
_BARE_LIST = r"\A[^\[{]*^[ \t]*\[\s*(?:\[|[\d.]+\s*,)"
_EXPERT_DATA = re.compile(f"{_EXPERT_KEY}|{_BARE_LIST}", re.MULTILINE)
# Matches: "hidden_size":
_MODEL_CONFIG_KEY = re.compile(r'"(?:hidden_size|d_model|architectures|model_type)"\s*:')
_MEASURED_COLUMN = re.compile(r"measured[_ (\[-]{1,2}[uµμ]s|[,;\t](?:step_ms|tokens_s_gpu)\b", re.IGNORECASE)
_READERS = (
    (_EXPERT_DATA, read_load_or_placement),
    (_MODEL_CONFIG_KEY, read_model_config),
    (_MEASURED_COLUMN, read_measured_table),
)


def read_any_format(paths: Sequence[Path]) -> FileContent | None:
    """Returns the content of the files, or None for a single file in an unknown format.

    Several files must be the listings of one cluster or the logs of one benchmark run. Raises `InputError`.
    """
    contents = [_read_file(path) for path in paths]
    if len(contents) == 1:
        return contents[0]
    if all(isinstance(content, BenchmarkLog) for content in contents):
        return read_benchmark(paths)
    if all(isinstance(content, list) for content in contents):
        return read_nccl_tests(paths)
    for path, content in zip(paths, contents, strict=True):
        if not isinstance(content, ClusterInventory):
            raise InputError(f"{path}: only a cluster's listings, or one benchmark's logs, can be read together")
    return merge_inventories(content for content in contents if isinstance(content, ClusterInventory))


def _read_file(path: Path) -> FileContent | None:
    if path_exists(path / "config.json"):
        return read_model_config(path)
    if is_torch_file(path):
        return read_load_or_placement(path)
    # Only a log may exceed the size limit. The first block identifies any other format, whose reader then refuses it.
    is_oversized = content_bytes(path) > MAX_FILE_BYTES
    text = next(read_log_blocks(path))[1] if is_oversized else read_pasted_output(path)
    if (benchmark := read_benchmark([path])).test:
        return benchmark
    collectives = read_nccl_tests([path])
    with error_context(path):
        if inventory := read_listings(read_pasted_output(path) if is_oversized and read_listings(text) else text):
            notes = [f"{run.where}: `epsim diagnose` reads this output of nccl-tests" for run in collectives[:1]]
            return replace(inventory, notes=(*inventory.notes, *notes))
    if collectives:
        return collectives
    if benchmark.notes:
        raise InputError(f"{benchmark.notes[0]}; the log has no complete result")
    for pattern, read in _READERS:
        if pattern.search(text):
            return read(path)
    return None
