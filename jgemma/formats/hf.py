"""Weights as transformers stores them: one safetensors file, or shards and an index."""

from pathlib import Path, PureWindowsPath

from jgemma.errors import JGemmaError
from jgemma.formats import safetensors
from jgemma.formats.checkpoint import Checkpoint, shards
from jgemma.formats.location import Location
from jgemma.text.files import read_json, write_json

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
SHARD_BYTES = 5 * 10**9


def read(location: Location) -> safetensors.Safetensors:
    if paths := location.fetch([SINGLE]):
        return safetensors.Safetensors(paths)
    if not location.fetch([INDEX]):
        refuse_pickles(location)
        raise location.lacks(f"weights ({SINGLE}, or {INDEX} and its shards)")
    homes = _read_index(location.folder / INDEX)
    files = sorted(set(homes.values()))
    if absent := [file for file in files if file not in location.files]:
        raise location.lacks(f"the shard {absent[0]}, which {INDEX} names")
    checkpoint = safetensors.Safetensors(location.fetch(files))
    if absent := [name for name in homes if name not in checkpoint.tensors]:
        raise location.lacks(f"the tensor {absent[0]}, which {INDEX} puts in {homes[absent[0]]}")
    return checkpoint


def refuse_pickles(location: Location) -> None:
    pickles = [file for file in location.files if file.endswith((".bin", ".pt", ".pth"))]
    if weights := sorted(set(pickles) - {"training_args.bin"}):
        raise JGemmaError(
            f"{location.name} has its weights only as pickles ({weights[0]}), which can run code "
            "and which jgemma never opens. If you trust them, load them in transformers or PEFT "
            "and call save_pretrained, which writes safetensors."
        )


def _read_index(path: Path) -> dict[str, str]:
    homes = read_json(path).get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(file, str) for file in homes.values()):
        raise JGemmaError(f"{path} must have a weight_map from tensor names to file names.")
    for file in set(homes.values()):
        # Windows' rules take in POSIX's, so an index is judged alike everywhere.
        if PureWindowsPath(file).anchor or ".." in PureWindowsPath(file).parts:
            raise JGemmaError(
                f"{path} names {file}, which is outside its folder. Do not trust this model."
            )
    return homes


def write(folder: Path, checkpoint: Checkpoint) -> None:
    groups = shards(checkpoint, SHARD_BYTES)
    if len(groups) == 1:
        safetensors.write(folder / SINGLE, checkpoint, groups[0])
        return
    homes: dict[str, str] = {}
    for number, names in enumerate(groups, 1):
        file = f"model-{number:05}-of-{len(groups):05}.safetensors"
        safetensors.write(folder / file, checkpoint, names)
        homes |= dict.fromkeys(names, file)
    size = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": homes})
