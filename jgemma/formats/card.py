"""The model card of an export."""

import json
from pathlib import Path

from jgemma.formats.source import Source

CARD = "README.md"
# For a base whose own card is not at hand.
_FAMILY_LICENCES = dict.fromkeys(("gemma", "gemma2", "gemma3", "gemma3n"), "gemma")
_LIBRARIES = {"hf": "transformers", "peft": "peft"}


def write_card(folder: Path, source: Source, family: str, format: str) -> None:
    """A base on this machine is named by its folder alone: the rest of the path is private."""
    own = _front_matter(source.folder / CARD)
    name = source.name if source.revision else Path(source.name).name
    fields = {"base_model": source.name if source.revision else own.get("base_model")}
    fields |= {"license": _FAMILY_LICENCES.get(family.removesuffix("_text"))}
    fields |= {key: value for key, value in own.items() if key.startswith("license")}
    fields |= {"library_name": _LIBRARIES.get(format), "tags": ["jgemma"]}  # type: ignore[dict-item]
    header = [f"{key}: {json.dumps(value)}" for key, value in fields.items() if value]
    revision = f" at revision `{source.revision}`" if source.revision else ""
    licence = fields.get("license_name") or fields["license"]
    kind = "An adapter for" if format in ("peft", "gguf-lora") else "Made from"
    body = [
        f"{kind} `{name}`{revision}, with jgemma.",
        f"The base model's licence{f' (`{licence}`)' if licence else ''} applies to it.",
    ]
    (folder / CARD).write_text("\n".join(["---", *header, "---", "", *body, ""]), encoding="utf-8")


def _front_matter(path: Path) -> dict[str, str]:
    import yaml

    text = path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
    try:
        values = yaml.safe_load(text.split("\n---")[0]) if text.startswith("---") else None
    except yaml.YAMLError:
        return {}
    return (
        {k: x for k, x in values.items() if isinstance(k, str) and isinstance(x, str)}
        if isinstance(values, dict)
        else {}
    )
