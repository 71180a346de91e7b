"""Works out which model a launch line loads, and in which format, from its folder or else from its name."""

import re
from pathlib import Path

from epsim._util.errors import InputError
from epsim._util.text_files import read_text
from epsim._util.user_paths import path_exists
from epsim.libraries.frameworks.deployment import CheckpointFormat

_PRESET_PATTERNS = {
    "deepseek-v3.2": r"deepseek-?v3[.-]2",
    "deepseek-v3": r"deepseek-?(?:v3|r1)(?!.*(?:distill|qwen|llama))|\bds-?(?:v3|r1)\b",
    "kimi-k2": r"kimi-?k2",
    "qwen3-235b-a22b": r"qwen3-(?:vl-)?235b",
    "qwen3-30b-a3b": r"qwen3-(?:vl-|coder-)?30b",
    "gpt-oss-120b": r"gpt-oss-120b",
    "mixtral-8x7b": r"mixtral-8x7b",
}
_FORMAT_PATTERNS: dict[CheckpointFormat, str] = {
    "4-bit": r"mxfp4|awq|gptq|int4|w4a",
    "nvfp4": r"fp4",
    "fp8": r"fp8",
    "bf16": r"bf16",
}
_PUBLISHED_FORMATS: dict[CheckpointFormat, str] = {
    "4-bit": r"gpt-oss|kimi-?k2[.-](?:5|6|think)",
    "fp8": r"deepseek|kimi",
}


def find_model(names: list[str], folder: Path) -> str | None:
    """Returns the `config.json` in the first name's folder if that is here, or else the preset that a name means."""
    if names and names[0] and path_exists(config := folder / names[0] / "config.json"):
        return str(config.resolve())
    for name in map(_normalize, names):
        for preset, pattern in _PRESET_PATTERNS.items():
            if re.search(pattern, name):
                return preset
    return None


def find_format(quantization: str, names: list[str], model: str | None) -> tuple[CheckpointFormat, bool]:
    """Returns the format of the experts' weights, and whether it is known and not only suggested by a name."""
    is_file = bool(model) and path_exists(Path(model or ""))
    stated = [quantization, *([_quantization_config(Path(model or ""))] if is_file else [])]
    if found := _match_format(stated, _FORMAT_PATTERNS):
        return found, True
    # A config need not state the format, since ModelOpt writes it to another file.
    published = None if is_file else _match_format([*names, model or ""], _PUBLISHED_FORMATS)
    return _match_format(names, _FORMAT_PATTERNS) or published or "bf16", False


def _quantization_config(path: Path) -> str:
    try:
        text = read_text(path / "config.json" if path.is_dir() else path)
    except InputError:
        return ""
    return " ".join(re.findall(r'"quant_(?:method|algo)"\s*:\s*"(\w+)"', text))


def _match_format(texts: list[str], patterns: dict[CheckpointFormat, str]) -> CheckpointFormat | None:
    matches = (each for text in texts for each, pattern in patterns.items() if re.search(pattern, _normalize(text)))
    return next(matches, None)


def _normalize(name: str) -> str:
    return name[:1024].lower().replace("_", "-")
