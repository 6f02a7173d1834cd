import json

import pytest
from openai.types.chat.chat_completion import Choice

from jgemma.serve.choices import ChatChoice
from jgemma.serve.schema import ChatBody
from jgemma.serve.worker import Update
from jgemma.text import Tokenizer
from tests.text.tiny import write_tokenizer

MARKS = ["<|tool_call>", "<tool_call|>", '<|"|>']
ARGUMENTS = {"to": 'a, b: {"c"}', "by": [1.5, True, {"k": None}]}
GEMMA4 = '<|tool_call>call:move{by:[1.5,true,{k:null}],to:<|"|>a, b: {"c"}<|"|>}<tool_call|>'
LLAMA = json.dumps({"name": "move", "parameters": ARGUMENTS})
FOLDED = json.dumps({"name": "move", "arguments": ARGUMENTS})


def answer(folder, text, **fields):
    """The streamed text and the whole choice, when the model writes `text`."""
    tokenizer = Tokenizer.from_folder(write_tokenizer(folder, extra_control=MARKS))
    tools = [{"type": "function", "function": {"name": "move"}}]
    body = ChatBody.parse(json.dumps({"model": "", "messages": [{}], "tools": tools} | fields))
    choice, pieces = ChatChoice(0, tokenizer, body), tokenizer.detokenizer()
    updates = [Update(0, pieces.push(id), [id], [], [], None) for id in tokenizer.encode(text)[1:]]
    updates.append(Update(0, "", [1], [], [], "stop"))
    return [choice.piece(x)["delta"]["content"] for x in updates], Choice(**choice.whole())


@pytest.mark.parametrize("call", [GEMMA4, LLAMA, f"<tool_call>\n{FOLDED}\n</tool_call>"])
def test_calls_are_parsed_and_never_shown_as_text(tmp_path, call):
    pieces, choice = answer(tmp_path, f"Sure. {call}{call}")
    assert ("".join(pieces), choice.message.content) == ("Sure. ", "Sure.")
    assert choice.finish_reason == "tool_calls"
    called = [x.function for x in choice.message.tool_calls]
    assert [(x.name, json.loads(x.arguments)) for x in called] == [("move", ARGUMENTS)] * 2


@pytest.mark.parametrize("text", ['A set {1, 2}, or {"name": "other"}', LLAMA[:-3], "I recall: no"])
def test_what_is_no_call_stays_text(tmp_path, text):
    pieces, choice = answer(tmp_path, text)
    assert "".join(pieces) == choice.message.content == text
    assert (choice.finish_reason, choice.message.tool_calls) == ("stop", None)


def test_tool_choice_and_parallel_calls(tmp_path):
    assert answer(tmp_path, LLAMA, tool_choice="none")[1].message.content == LLAMA
    assert len(answer(tmp_path, LLAMA * 2, parallel_tool_calls=False)[1].message.tool_calls) == 1
