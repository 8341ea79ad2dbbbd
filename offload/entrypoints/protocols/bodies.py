"""Request bodies, as pydantic models. A field's description completes "x must be ..." in errors."""

import contextlib
import re
from typing import Annotated, Any, Literal, Self

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, InstanceOf, ValidationError, model_validator

from offload.chat.messages import MAX_NESTING
from offload.errors import UsageError
from offload.inputs import InvalidValueError, nests_within
from offload.sampling_params import MAX_TOP_LOGPROBS

MAX_N = 16
MAX_GUIDED_CHOICES = 10_000

# A large body must not take more memory than `parsing_nbytes` allows for. `InstanceOf` keeps pydantic from
# copying a container, and `fail_fast` from making an error for each of a list's items.
Object = Annotated[InstanceOf[dict[str, Any]], Field(description="a JSON object")]
Array = Annotated[InstanceOf[list[Any]], Field(description="a list")]
Flag = Annotated[bool, Field(description="true or false")]
String = Annotated[str, Field(description="a string")]
Parts = Annotated[
    str | Annotated[list[Object], Field(fail_fast=True)], Field(description="a string or a list of objects")
]
_Prompt = str | Annotated[list[int], Field(fail_fast=True)]
_Pair = Annotated[list[Any], Field(min_length=2, max_length=2)]
_Choices = Annotated[list[str], Field(min_length=1, max_length=MAX_GUIDED_CHOICES, fail_fast=True)]
NumLogprobs = Annotated[
    int, Field(ge=0, le=MAX_TOP_LOGPROBS, description=f"a whole number from 0 to {MAX_TOP_LOGPROBS}")
]
_ESCAPES = re.compile(rb"(?i)\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(?P<lone>\\ud[89a-f][0-9a-f]{2})")


def parsed_json(data: bytes | bytearray, what: str) -> Any:
    """Parse JSON without a decoded copy. Unlike `json.loads`, refuse deep nesting and lone surrogates.

    In a chat, a lone surrogate becomes U+FFFD. Agents cut a tool's output in the middle of an emoji, and then
    send it again with every turn.
    """
    try:
        return pydantic_core.from_json(data, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        refusal = UsageError(f"{what} is not valid JSON: {error}.")
    mended = data if isinstance(data, bytearray) else bytearray(data)
    for escape in _ESCAPES.finditer(mended):
        if escape["lone"]:
            mended[escape.start() : escape.end()] = rb"\ufffd"
    with contextlib.suppress(ValueError):
        value = pydantic_core.from_json(mended, allow_inf_nan=False, cache_strings=False)
        if isinstance(value, dict) and value.keys() & {"messages", "input"}:
            return value
    raise refusal


class RequestBody(BaseModel):
    """A JSON object in which a null is no field and nothing is coerced. Unknown fields are allowed."""

    model_config = ConfigDict(strict=True, extra="allow")

    @classmethod
    def parse(cls, body: object, where: str = "") -> Self:
        """Validate a request's body, or its part at `where`. An error names the first bad field."""
        if not isinstance(body, dict):
            what = where or "The request's body"
            raise UsageError(f"{what} must be a JSON object, not {body!r:.80}.")
        if not where and not nests_within(body, MAX_NESTING):  # Code further on recurses.
            raise UsageError(f"The request's body is nested over {MAX_NESTING} deep. Flatten it.")
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
        expected = cls.model_fields[name].description
        path = f"{where}.{name}" if where else name
        if body.get(name) is None:
            raise InvalidValueError(f"{path} is missing. It must be {expected}.", path)
        raise InvalidValueError(f"{path} must be {expected}, not {body[name]!r:.80}.", path)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, body: object) -> object:
        if not isinstance(body, dict):
            return body
        return {name: value for name, value in body.items() if value is not None}


class _ResponseFormat(RequestBody):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Object | None = None
    schema_: Object | None = Field(None, alias="schema")


class _StructuredOutputs(RequestBody):
    model_config = ConfigDict(extra="forbid")

    json_: Object | str | None = Field(None, alias="json")
    json_object: bool = False
    choice: _Choices | None = None
    regex: str = ""
    grammar: str = ""
    disable_fallback: bool = False  # This is about vLLM's back ends.
    disable_any_whitespace: Literal[False] = False
    disable_additional_properties: Literal[False] = False


class _StreamOptions(RequestBody):
    include_usage: bool = False


class _Function(RequestBody):
    name: str = Field(min_length=1)


class _NamedToolChoice(RequestBody):
    type: Literal["function"] = "function"
    function: _Function


class _AllowedTools(RequestBody):
    mode: Literal["auto", "required"] = "auto"
    tools: list[_NamedToolChoice] = Field(min_length=1, fail_fast=True)


class AllowedToolChoice(RequestBody):
    type: Literal["allowed_tools"]
    allowed_tools: _AllowedTools


class GenerationBody(RequestBody):
    """What chats and completions share. The fields that `SamplingParams` declares are in `model_extra`."""

    n: int = Field(1, ge=1, le=MAX_N, description=f"a whole number from 1 to {MAX_N}")
    stream: Flag = False
    stream_options: _StreamOptions = Field(
        _StreamOptions(), description="a JSON object whose include_usage is true or false"
    )
    return_progress: Flag = False
    logprobs: bool | NumLogprobs = Field(
        False, description=f"true, false or a whole number from 0 to {MAX_TOP_LOGPROBS}"
    )
    response_format: _ResponseFormat = Field(
        _ResponseFormat.model_validate({"type": "text"}),
        description='{"type": "text"}, {"type": "json_object"} '
        'or {"type": "json_schema", "json_schema": {"schema": {...}}}',
    )
    json_schema: Object | str | None = Field(None, description="a JSON schema")  # llama.cpp's
    grammar: String = ""  # llama.cpp's
    grammar_string: String = ""  # text-generation-webui's
    # These are vLLM's.
    guided_json: Object | str | None = Field(None, description="a JSON schema")
    guided_choice: _Choices | None = Field(None, description=f"a list of 1 to {MAX_GUIDED_CHOICES} strings")
    guided_regex: String = ""
    guided_grammar: String = ""
    structured_outputs: _StructuredOutputs = Field(
        _StructuredOutputs.model_validate({}),
        description="an object with one of json, json_object, choice, regex and grammar, and nothing else",
    )
    do_sample: Flag = True
    logit_bias: Object | Annotated[list[_Pair], Field(fail_fast=True)] = Field(
        {}, description="an object of token ids and biases, or a list of such pairs"
    )
    custom_token_bans: str | Array = Field("", description="a list of token ids, or a string of them")
    ban_eos_token: Flag = False
    skip_special_tokens: Flag = True


class ChatBody(GenerationBody):
    messages: list[Object] = Field(min_length=1, fail_fast=True, description="a list of one or more messages")
    tools: Array = Field([])
    tool_choice: Literal["none", "auto", "required"] | _NamedToolChoice | AllowedToolChoice | None = Field(
        None,
        description='none, auto, required, allowed_tools or {"type": "function", "function": {"name": ...}}',
    )
    parallel_tool_calls: Flag = True
    functions: Array = Field([])  # OpenAI's older form of `tools`
    function_call: Literal["none", "auto"] | _Function | None = Field(
        None, description='none, auto or {"name": ...}'
    )
    top_logprobs: NumLogprobs = 0
    reasoning_effort: str | None = Field(None, description="a string")
    enable_thinking: bool | None = Field(None, description="true or false")
    think: bool | None = Field(None, description="true or false")  # ollama's
    add_generation_prompt: bool | None = Field(None, description="true or false")  # vLLM's
    continue_final_message: bool | None = Field(None, description="true or false")  # vLLM's
    chat_template_kwargs: Object = Field({})


class CompletionBody(GenerationBody):
    prompt: _Prompt | Annotated[list[_Prompt], Field(fail_fast=True)] = Field(
        description="a string, a list of token ids, or a list of either"
    )
    suffix: String = ""
    echo: Flag = False
    add_bos_token: Flag = True  # text-generation-webui's
    add_special_tokens: Flag = True  # vLLM's

    @property
    def prompts(self) -> list[Any]:
        is_batch = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if is_batch else [self.prompt]


class TokenizeBody(RequestBody):
    content: str | None = Field(None, description="a string")  # llama.cpp's
    text: str | None = Field(None, description="a string")  # text-generation-webui's
    prompt: str | None = Field(None, description="a string")  # vLLM's
    add_special: bool | None = Field(None, description="true or false")
    add_special_tokens: bool | None = Field(None, description="true or false")

    @property
    def source(self) -> str:
        for text in (self.content, self.text, self.prompt):
            if text is not None:
                return text
        raise InvalidValueError("prompt is missing. It must be a string.", "prompt")

    @property
    def add_bos(self) -> bool:
        """Whether to add a BOS. Unless the request says, only `prompt` gets one."""
        default = self.content is None and self.text is None
        return next(flag for flag in (self.add_special_tokens, self.add_special, default) if flag is not None)


class DetokenizeBody(RequestBody):
    tokens: Array
