"""What SGLang, vLLM, TensorRT-LLM and Megatron-LM ask of a communication library, given their launch lines.

Each package here is one framework, and its `__init__.py` defines `FRAMEWORK`.
"""

from importlib import import_module

from epsim.libraries.frameworks.framework import AnyFramework

_PACKAGES = ("sglang", "vllm", "trtllm_serve", "megatron")


def find_frameworks() -> list[AnyFramework]:
    return [import_module(f"{__name__}.{name}").FRAMEWORK for name in _PACKAGES]
