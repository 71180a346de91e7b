"""Reads the version and the features of an installed DeepEP from its files, without importing it."""

import mmap
import re
from pathlib import Path

from epsim._util.errors import UnavailableError

_BUFFER_SOURCES = ("buffers/legacy.py", "buffer.py")
"""The file that defines `Buffer`, from 2.0 on and before it."""
_LOW_LATENCY_COMBINE = re.compile(rb"12internode_ll7combineILb[01]ELi(\d+)ELi(\d+)E")
"""The mangled name of `combine<kUseLogFMT, kHidden, kNumMaxTopk, ...>`. CUDA registers kernels by name, so the names
are in a stripped extension too."""


def installed_settings(package_dir: Path, extension: Path) -> dict[str, object]:
    """Returns the scenario settings, by dotted key, that describe the `deep_ep` package in `package_dir`.

    `extension` is its compiled module. A setting that the files do not show is left out. Every commit between the tag
    v1.2.1 and 2.0 is version 1.2.1, with the features that it has gained.

    Raises `UnavailableError` if the package has no V1 `Buffer`, or if a file cannot be read.
    """
    try:
        settings = _python_settings(package_dir)
        with extension.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as binary:
            return settings | _extension_settings(binary)
    except (OSError, ValueError) as error:
        raise UnavailableError(
            f"the installed DeepEP in {package_dir} and {extension} cannot be read: {error}. Reinstall it"
        ) from error


def _python_settings(package_dir: Path) -> dict[str, object]:
    path = next((package_dir / name for name in _BUFFER_SOURCES if (package_dir / name).is_file()), None)
    if path is None:
        raise UnavailableError(f"the DeepEP in {package_dir} has no V1 Buffer. Install a version from 1.2.1 to 2.1.0")
    source = path.read_text(encoding="utf-8")
    is_before_2_0 = path.parent == package_dir
    settings: dict[str, object] = {
        "stack.features.low_latency_timeout": bool(re.search(r"\benable_shrink: bool", source)),
        # From 2.0 on, `allow_mnnvl` selects fabric handles.
        "stack.features.has_use_fabric": not is_before_2_0 or "use_fabric" in source,
    }
    init_source = (package_dir / "__init__.py").read_text(encoding="utf-8")
    if is_before_2_0:
        settings["stack.version"] = "1.2.1"
    elif version := re.search(r"""^__version__ = ['"](\d+(?:\.\d+)*)""", init_source, re.MULTILINE):
        settings["stack.version"] = version[1]
    return settings


def _extension_settings(binary: mmap.mmap) -> dict[str, object]:
    # Only an SM90 build asks for TMA's shared memory, and the assertion on that call keeps its text.
    has_sm90 = binary.find(b"cudaFuncAttributeMaxDynamicSharedMemorySize, smem_size") >= 0
    settings: dict[str, object] = {
        "stack.features.built_with_sm90": has_sm90,
        "stack.features.built_with_nvshmem": binary.find(b"nvshmemi_ibgda_device_state_d") >= 0,
    }
    kernels = {(int(hidden), int(topk)) for hidden, topk in _LOW_LATENCY_COMBINE.findall(binary)}
    if hidden_sizes := {hidden for hidden, _ in kernels}:
        settings["stack.features.has_hidden_3072"] = 3072 in hidden_sizes
        settings["stack.features.max_topk"] = max(topk for _, topk in kernels)
    if 3072 in hidden_sizes:
        # SGLang's wheel calls itself 2.1.0 too, so only its kernels tell it apart.
        settings["stack.features.sglang_wheel"] = 3584 in hidden_sizes and binary.find(b"use_nvfp4") >= 0
    # The first parameter of this kernel is `const topk_idx_t*`, which is mangled as PKi if it has 32 bits.
    if re.search(rb"6layout19get_dispatch_layoutI(?:Li\d+E)+EEvPKi", binary):
        settings["stack.env.TOPK_IDX_BITS"] = "32"
    return settings
