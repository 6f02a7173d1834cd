"""A tokenizer with Gemma's conventions and under 400 entries, for tests."""

import json
from pathlib import Path

CONTROL = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<start_of_turn>", "<end_of_turn>"]
PAD, EOS, BOS, UNK, MASK, START_OF_TURN, END_OF_TURN = range(len(CONTROL))
MERGES = [
    pair.split()
    for pair in "▁ t,h e,▁t he,e r,u s,us er,m o,d e,mo de,mode l,i n,▁ a,o n,▁ i,▁i s".split(",")  # noqa: SIM905
]

# Like Gemma 2's, it has no system role and knows nothing of tools.
TEMPLATE = """\
{{- bos_token }}
{%- for turn in messages %}
    {%- if turn.role != loop.cycle("user", "assistant") %}
        {{- raise_exception("Turns must alternate between user and assistant") }}
    {%- endif %}
    {{- "<start_of_turn>" ~ loop.cycle("user", "model") ~ "\\n" }}
    {{- turn.content.strip() ~ "<end_of_turn>\\n" }}
{%- endfor %}
{{- "<start_of_turn>model\\n" if add_generation_prompt else "" }}"""


def write_tokenizer(folder, chat=True, *, template=TEMPLATE, extra_control=()):
    """Write tokenizer.json and tokenizer_config.json, and a chat template if `chat`."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    pieces = [
        *CONTROL,
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *"▁\n",
        *map(chr, range(33, 127)),
        *map("".join, MERGES),
        *extra_control,
    ]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    bos = {"SpecialToken": {"id": "<bos>", "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    spec = {
        "version": "1.0",
        "added_tokens": [
            {"id": vocab[token], "content": token, "special": True, **flags}
            for token in (*CONTROL, *extra_control)
        ],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "pre_tokenizer": None,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, first],
            "pair": [bos, first, bos, second],
            "special_tokens": {"<bos>": {"id": "<bos>", "ids": [BOS], "tokens": ["<bos>"]}},
        },
        "decoder": {
            "type": "Sequence",
            "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
            ],
        },
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "fuse_unk": True,
            "byte_fallback": True,
            "vocab": vocab,
            "merges": MERGES,
        },
    }
    config = {f"{name}_token": f"<{name}>" for name in ("pad", "eos", "bos", "unk")}
    config |= {"tokenizer_class": "GemmaTokenizer", "add_bos_token": True}
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if chat:
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    return folder
