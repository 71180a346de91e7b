"""Reads the launch lines of SGLang, vLLM, TensorRT-LLM and Megatron-LM, and turns them into a scenario.

This package reads the words. What a framework does with them is in `epsim.libraries.frameworks`.
"""

from epsim.inputs.launch.build_scenario import LaunchOptions, read_launch
from epsim.inputs.launch.launch import LaunchFile

__all__ = ["LaunchFile", "LaunchOptions", "read_launch"]
