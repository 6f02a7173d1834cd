"""Conversations in the one form that templates expect, and rewrites for what a template lacks."""

import json
from collections.abc import Mapping
from typing import Any

from jgemma.errors import JGemmaError

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None

IMAGE = "\ufdd0\ufde8\ufdd3"  # Where an image stands in a message's text.
_IMAGE_PARTS = ("image", "image_url", "input_image")

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model"), "assistant"),
    **dict.fromkeys(("tool", "function", "ipython", "observation"), "tool"),
}


def clean_messages(messages: Any) -> list[Message]:
    """Checked copies, with standard roles, text for content and objects for arguments."""
    if not isinstance(messages, list | tuple) or not messages:
        raise JGemmaError(
            f"A conversation is a list of one or more messages, not {brief(messages)}."
        )
    cleaned = []
    for number, message in enumerate(messages, 1):
        try:
            cleaned.append(_clean_message(message))
        except JGemmaError as error:
            raise JGemmaError(f"Message {number} {error}") from None
    return cleaned


def clean_tools(tools: Any) -> Tools:
    """Tool definitions in OpenAI's form, from that form, bare functions or JSON text."""
    tools = parsed(tools)
    if not tools:
        return None
    if isinstance(tools, list | tuple) and all(isinstance(tool, Mapping) for tool in tools):
        return [
            dict(tool) if "function" in tool else {"type": "function", "function": dict(tool)}
            for tool in tools
        ]
    raise JGemmaError(f"`tools` should be a list of JSON objects, not {brief(tools)}.")


def parsed(value: Any) -> Any:
    """Data that may have been stored as JSON text. Anything else is returned as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value


def fold_system(messages: list[Message]) -> list[Message]:
    """Put the system prompt at the top of the first user turn, as Gemma 3's template does."""
    if messages[0]["role"] != "system":
        return messages
    system, *rest = messages
    if rest and rest[0]["role"] == "user":
        return [{**rest[0], "content": f"{system['content']}\n\n{rest[0]['content']}"}, *rest[1:]]
    return [{**system, "role": "user"}, *rest]


def fold_tools(messages: list[Message], tools: Tools) -> list[Message]:
    """Write tools into the system prompt, calls into replies and results into user turns."""
    if tools:
        lines = [
            'To call a function, reply with {"name": ..., "arguments": ...}. The functions are:',
            *(_json(tool["function"]) for tool in tools),
        ]
        if messages[0]["role"] == "system":
            lines.insert(0, messages[0]["content"] + "\n")
            messages = messages[1:]
        messages = [{"role": "system", "content": "\n".join(lines)}, *messages]

    folded: list[Message] = []
    previous = None
    for message in messages:
        role = message["role"]
        calls = [_json(call["function"]) for call in message.get("tool_calls", ())]
        content = "\n".join(filter(None, [message["content"], *calls]))
        if previous == "tool" and role in ("tool", "user"):
            folded[-1]["content"] += "\n" + content
        else:
            folded.append({"role": "user" if role == "tool" else role, "content": content})
        previous = role
    return folded


def uses_tools(messages: list[Message], tools: Tools) -> bool:
    return bool(tools) or any(each["role"] == "tool" or "tool_calls" in each for each in messages)


def _clean_message(given: Any) -> Message:
    if not isinstance(given, Mapping):
        raise JGemmaError(f"should be an object with `role` and `content`, not {brief(given)}.")
    # Tables fill absent fields with null, and templates test only whether a field is there.
    message = {key: value for key, value in given.items() if value is not None}
    role = _ROLES.get(str(message.get("role")).strip().lower())
    if role is None:
        found = f"the role {brief(message['role'])}" if "role" in message else "no `role`"
        raise JGemmaError(f"has {found}. Use system, user, assistant or tool.")

    calls = parsed(message.pop("tool_calls", None) or message.pop("function_call", None))
    if calls:
        calls = calls if isinstance(calls, list | tuple) else [calls]
        message["tool_calls"] = [_clean_call(call) for call in calls]
    elif "content" not in message:
        raise JGemmaError("has no `content`.")
    content = message.get("content", "")
    message.pop("images", None)
    if isinstance(content, list | tuple) and any(map(_is_image, content)):
        message["images"] = [_source_of(part) for part in content if _is_image(part)]
        # Templates trim each text beside an image.
        content = "".join(IMAGE if _is_image(x) else _text_of([x]).strip() for x in content)
    elif role != "tool" or _has_parts(content):
        content = _text_of(content)
    elif not isinstance(content, str):
        content = _json(content)
    return message | {"role": role, "content": content}


def _clean_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise JGemmaError(f"has a tool call with no function name: {brief(call)}.")
    arguments = parsed(function.get("arguments") or function.get("parameters") or {})
    if not isinstance(arguments, Mapping):
        raise JGemmaError(f"has tool arguments that are not a JSON object: {brief(arguments)}.")
    cleaned = {"name": function["name"], "arguments": dict(arguments)}
    return {
        **({"id": call["id"]} if call.get("id") else {}),
        "type": "function",
        "function": cleaned,
    }


def images_in(messages: list[Message]) -> list[Any]:
    """Of cleaned messages, in order. An image part that names no image gives None."""
    return [source for message in messages for source in message.get("images", ())]


def _is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _IMAGE_PARTS


def _source_of(part: Mapping[str, Any]) -> Any:
    source = next(
        (part[k] for k in ("image", "image_url", "url", "path") if part.get(k) is not None), None
    )
    return source.get("url", source) if isinstance(source, Mapping) else source


def _has_parts(content: Any) -> bool:
    return isinstance(content, list) and any(
        isinstance(part, Mapping) and part.get("type") == "text" for part in content
    )


def _text_of(content: Any) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, int | float):
        return _json(content)
    if not isinstance(content, list | tuple):
        raise JGemmaError(f"should have text as its `content`, not {brief(content)}.")
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in content]
    for part, text in zip(content, texts, strict=True):
        if not isinstance(text, str):
            raise JGemmaError(f"has a part that is neither text nor an image: {brief(part)}.")
    return "".join(map(str, texts))


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def brief(value: Any) -> str:
    """A value as an error message quotes it."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
