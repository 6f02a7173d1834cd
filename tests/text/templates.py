"""Small chat templates, each with one of the habits that real ones have."""

from jgemma.text import Tokenizer
from tests.text.tiny import write_tokenizer

MARKERS = ("<t>", "</t>", "<call>", "</call>", "<result>", "</result>", "<think>", "</think>")

# Results go inside the model's turn, and the generation prompt is not a prefix of a full turn.
INLINE_TOOLS = """\
{{- bos_token }}
{%- if tools %}{{ "<t>tools\\n" ~ tools | tojson ~ "</t>\\n" }}{% endif %}
{%- for m in messages %}
    {%- if m.role == "tool" %}
        {{- ("<result>" if loop.previtem.role == "tool" else "") ~ m.content ~ "</result>" }}
        {%- continue %}
    {%- endif %}
    {%- if loop.first or loop.previtem.role != "tool" %}{{ "<t>" ~ m.role ~ "\\n" }}{% endif %}
    {%- for call in m.tool_calls %}{{ "<call>" ~ call.function | tojson ~ "</call>" }}{% endfor %}
    {{- "<result>" if m.tool_calls else m.content ~ "</t>\\n" }}
{%- endfor %}
{%- if add_generation_prompt %}{{ "<t>assistant\\n<think></think>" }}{% endif %}"""

# No BOS, a dated system turn, and generation tags.
DATED = """\
{{- "<t>system\\n" ~ strftime_now("%Y-%m-%d") ~ "</t>" }}
{%- for m in messages %}
    {{- "<t>" ~ m.role ~ "\\n" }}{% generation %}{{ m.content ~ "</t>" }}{% endgeneration %}
{%- endfor %}
{%- if add_generation_prompt %}{{ "<t>assistant\\n" }}{% endif %}"""

# Replies are opened by ordinary text, and there is no generation prompt.
BRACKETS = """\
{%- for m in messages %}
    {%- if m.role == "user" %}{{ bos_token ~ "[ASK] " ~ m.content ~ " [/ASK]" }}
    {%- elif m.role == "assistant" %}{{ " " ~ m.content ~ eos_token }}{% endif %}
{%- endfor %}"""


def tokenizer_with(folder, template):
    return Tokenizer.from_folder(write_tokenizer(folder, template=template, extra_control=MARKERS))


def turns(*contents):
    """User and assistant messages, in turn."""
    roles = ("user", "assistant")
    return [{"role": roles[i % 2], "content": content} for i, content in enumerate(contents)]


def call(name, **arguments):
    function = {"name": name, "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"type": "function", "function": function}]}


def tool(name, description="Does a thing."):
    return {"type": "function", "function": {"name": name, "description": description}}
