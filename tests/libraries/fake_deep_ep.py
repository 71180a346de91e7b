"""A made-up install of DeepEP 1.2.1, with only the strings from which epsim reads its version and features."""

import importlib

_EXTENSION_STRINGS = (
    "cudaFuncAttributeMaxDynamicSharedMemorySize, smem_size",
    "nvshmemi_ibgda_device_state_d",
    "_ZN7deep_ep12internode_ll7combineILb0ELi7168ELi11ELi4EEEvPv",
)


def install(folder, monkeypatch, *, init="raise SystemExit('deep_ep was imported')", extra_strings=()):
    """Puts the package first on the import path, and returns the path of its compiled module."""
    (package := folder / "deep_ep").mkdir()
    (package / "__init__.py").write_text(init)
    (package / "buffer.py").touch()
    (extension := folder / "deep_ep_cpp.so").write_text("\0".join([*_EXTENSION_STRINGS, *extra_strings]))
    monkeypatch.syspath_prepend(folder)
    importlib.invalidate_caches()
    return extension
