"""Each family's markers, and how its chat template gives it away."""

import re

from offload.text.replies.arguments import GemmaObject, Json, Tags
from offload.text.replies.calls import CallId, Envelope, Name, Syntax
from offload.text.replies.harmony import Harmony
from offload.text.replies.markup import Markup, Thought

# Qwen2.5's and Qwen3's. It is also what a model is asked for if its template does not describe tools.
_JSON = Syntax("<tool_call>\n", (Envelope(), "\n</tool_call>"), "\n")
_QWEN_TAGS = Tags("<parameter=", ">", "</parameter>\n", "</function>", padding="\n")
_QWEN_XML = Syntax("<tool_call>\n<function=", (Name(), ">\n", _QWEN_TAGS, "\n</tool_call>"), "\n")
_LLAMA = Syntax("", (Envelope("parameters", known_only=True),), separator=None)
_LLAMA_TAGGED = Syntax("<|python_tag|>", (Envelope("parameters"),), separator=None)
_MISTRAL = Syntax("[TOOL_CALLS]", (Name(), CallId("[CALL_ID]"), "[ARGS]", Json()))
_MISTRAL_LIST = Syntax("[TOOL_CALLS][", (Envelope(),), ", ", "]")
_GRANITE = Syntax("<|tool_call|>[", (Envelope(),), ", ", "]")
_GEMMA = Syntax("<|tool_call>call:", (Name(), GemmaObject(), "<tool_call|>"))
_KIMI = Syntax(
    "<|tool_calls_section_begin|>",
    (
        *("<|tool_call_begin|>functions.", Name(re.compile(r"[\w./-]*")), CallId(":", '":" /[0-9]{1,4}/')),
        *("<|tool_call_argument_begin|>", Json(), "<|tool_call_end|>"),
    ),
    closer="<|tool_calls_section_end|>",
)
_DEEPSEEK = Syntax(
    "<｜tool▁calls▁begin｜>",
    ("<｜tool▁call▁begin｜>", Name(), "<｜tool▁sep｜>", Json(), "<｜tool▁call▁end｜>"),
    closer="<｜tool▁calls▁end｜>",
)
_DEEPSEEK_FENCED = Syntax(
    _DEEPSEEK.opener,
    (
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        Name(),
        "\n```json\n",
        Json(),
        "\n```<｜tool▁call▁end｜>",
    ),
    "\n",
    _DEEPSEEK.closer,
)


def _glm(gap: str) -> Syntax:
    tags = Tags("<arg_key>", f"</arg_key>{gap}<arg_value>", f"</arg_value>{gap}", "</tool_call>")
    return Syntax("<tool_call>", (Name(), gap, tags), gap)


# The first row is taken whose texts are all in the template.
_CALLS = {
    ("<arg_key>", "<tool_call>{function-name}<arg_key>"): (_glm(""),),
    ("<arg_key>",): (_glm("\n"),),
    ("<tool_call>", "<parameter="): (_QWEN_XML,),
    ("<|tool_call>",): (_GEMMA,),
    ("[TOOL_CALLS]", "[ARGS]"): (_MISTRAL, _MISTRAL_LIST),
    ("[TOOL_CALLS]",): (_MISTRAL_LIST, _MISTRAL),
    (_DEEPSEEK.opener, "```json"): (_DEEPSEEK_FENCED,),
    (_DEEPSEEK.opener,): (_DEEPSEEK,),
    (_KIMI.opener,): (_KIMI,),
    ("<|tool_call|>", "<|start_of_role|>"): (_GRANITE,),
    ("<|start_header_id|>", '"parameters"'): (_LLAMA, _LLAMA_TAGGED),
}
_THOUGHTS = (
    Thought("<|channel>thought", "<channel|>"),
    Thought("[THINK]", "[/THINK]"),
    Thought("<think>", "</think>"),
)


def family_of(template: str) -> Markup | Harmony:
    if "<|channel|>" in template and "<|message|>" in template:
        return Harmony()
    thought = next((each for each in _THOUGHTS if any(marker in template for marker in each)), None)
    own = next((each for texts, each in _CALLS.items() if all(text in template for text in texts)), ())
    return Markup(thought, (*own, _JSON))
