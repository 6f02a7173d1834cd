"""The settings and chat templates that a checkpoint keeps beside its vocabulary."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jgemma.errors import JGemmaError

FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file, or an empty one if there is no such file."""
    if not path.is_file():
        return {}
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise JGemmaError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise JGemmaError(f"{path} should hold a JSON object.")
    return value


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")


def read_settings(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json, completed from the files that older checkpoints have instead."""
    settings = read_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:
        settings |= read_json(folder / "special_tokens_map.json")
        added = read_json(folder / "added_tokens.json")
        settings["added_tokens_decoder"] = {id: {"content": text} for text, id in added.items()}
    return settings


def named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """`bos_token`, `eos_token` and the like, as text."""
    values = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token")
    }
    return {name: value for name, value in values.items() if isinstance(value, str)}


def read_templates(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    """Chat templates by name. A checkpoint with just one calls it "default"."""
    if (path := folder / "chat_template.jinja").is_file():
        return {"default": path.read_text(encoding="utf-8-sig", errors="replace")}
    found = settings.get("chat_template")
    found = found or read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(found, list):
        return {entry["name"]: entry["template"] for entry in found}
    return {"default": found} if isinstance(found, str) else found or {}
