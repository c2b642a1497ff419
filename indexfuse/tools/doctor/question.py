"""What doctor is asked about, from the forms in which people have it: a launch command, a model and a GPU."""

import importlib
import itertools
import json
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from indexfuse.indexer.config import expand_home, read_config
from indexfuse.patches import ENGINES
from indexfuse.tools.models import small as models

# Engines find a ModelOpt checkpoint's quantisation only here.
QUANTISATION_FILE = "hf_quant_config.json"
CARDS = {
    "a100": 80,
    "a800": 80,
    "l4": 89,
    "l40s": 89,
    "gh200": 90,
    "h20": 90,
    "h100": 90,
    "h200": 90,
    "h800": 90,
    "b200": 100,
    "gb200": 100,
    "b300": 103,
}
_ARCHS = (80, 86, 89, 90, 100, 103, 110, 120, 121)
# What a patch looks at beside the indexer's own keys.
_KEPT_KEYS = ("dtype", "quantization_config")


class Command(NamedTuple):
    engine: str
    arguments: list[str]
    # Those that are set in front of it.
    variables: dict[str, str]


def launch_module(engine: str) -> Any:
    return importlib.import_module(f"indexfuse.patches.{engine}.harness.launch")


def _split_as_a_shell_would(line: str) -> list[str]:
    words = map(os.path.expanduser, shlex.split(line.replace("\\\n", " ")))
    return list(itertools.takewhile(lambda word: not re.match(r"[\d&]?>|\||&$", word), words))


def read_command(words: Sequence[str]) -> Command:
    """It may come as one quoted word, and behind variables and launchers such as `uv run`."""
    rest = _split_as_a_shell_would(words[0]) if len(words) == 1 else list(words)
    starts = {start: engine for engine in ENGINES for start in launch_module(engine).COMMANDS}
    variables: dict[str, str] = {}
    for place, word in enumerate(rest):
        if setting := re.fullmatch(r"(\w+)=(.*)", word, re.DOTALL):
            variables[setting[1]] = setting[2]
            continue
        program = re.sub(r"^python[\d.]*$", "python", Path(word).name)
        command = [program, *itertools.dropwhile("-u".__eq__, rest[place + 1 :])]
        for start, engine in starts.items():
            if tuple(command[: len(start)]) == start:
                return Command(engine, command[len(start) :], variables)
    known = ", ".join(f"`{' '.join(start)}`" for start in starts)
    raise ValueError(f"The command must run one of {known}, not `{' '.join(rest[:3])}`.")


def read_arch(gpu: str) -> int:
    word = re.sub(r"^(nvidia|sm)|[\s_.-]", "", gpu.strip().lower())
    # nvidia-smi adds the form and the memory, as in "NVIDIA H100 80GB HBM3".
    card = next(filter(CARDS.__contains__, re.split(r"[\s_-]", gpu.lower())), word)
    arch = CARDS.get(card) or (int(digits[1]) if (digits := re.fullmatch(r"(\d{2,3})[af]?", word)) else 0)
    if arch not in _ARCHS:
        known = ", ".join([*(f"sm{each}" for each in _ARCHS), *map(str.upper, CARDS)])
        raise ValueError(f"--gpu is {gpu!r}, but must be one of {known}. For other GPUs, run doctor on one.")
    return arch


def find_model(model: str) -> Path:
    """A built-in model, a path, or a hub id, of which only the config files are fetched."""
    if (
        expand_home(model).exists()
        or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model)
        or model.endswith(".json")
    ):
        return models.find_config(model)
    import huggingface_hub

    try:
        folder = huggingface_hub.snapshot_download(model, allow_patterns=["config.json", QUANTISATION_FILE])
    except Exception as error:
        cause = str(error).strip().splitlines()[0]
        raise ValueError(f"{model} is no path here, and the hub did not give its config: {cause}") from error
    return Path(folder)


def write_stand_in(source: Path, folder: Path, engine: str) -> None:
    """The engine reads a small, clean config with the same indexer, however the files were saved."""
    real = read_config(source)
    real["dtype"] = real.get("dtype") or real.get("torch_dtype")
    # What the real config leaves out stays out: without a dtype, SGLang takes fp16.
    config = {key: value for key, value in models.small_config(source).items() if key not in _KEPT_KEYS}
    config |= {key: real[key] for key in _KEPT_KEYS if real.get(key)}
    models.write_config(folder, config, engine)
    if (quantisation := (source if source.is_dir() else source.parent) / QUANTISATION_FILE).exists():
        (folder / QUANTISATION_FILE).write_text(json.dumps(read_config(quantisation)))
