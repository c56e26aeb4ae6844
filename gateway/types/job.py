"""What a client asks for and what it used, in the one form to which every endpoint translates."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import astuple

from gateway.types.conversation import Conversation, Tool
from gateway.types.generation import Sampling, Schema
from gateway.types.notice import Notices
from gateway.types.settings import SamplingSettings

_TOKEN_BYTES, LISTED_TOKEN_BYTES = 150, 400


class ToolChoice(Struct, frozen=True):
    mode: Literal["auto", "required"] = "auto"
    only: str | None = None  # the name of the one tool to call
    parallel: bool = True
    allowed: frozenset[str] | None = None  # the names of the tools that may be called, if not all may


class Texts(Struct, frozen=True):
    """Prompts that the caller has rendered, as text or as ids."""

    prompts: list[str | list[int]]
    add_special_tokens: bool = True
    keep_last: int | None = None  # tokens, of a prompt that has more
    suffix: str = ""  # the text before which each reply is to fit


class JobOptions(Struct, frozen=True, kw_only=True):
    """What a job has both before and after it is resolved."""

    input: Conversation | Texts
    size: int  # of the request, in bytes
    sampling: Sampling = Sampling()  # its schema is the one for an answer
    max_tokens: int | None = None
    choices_per_prompt: int = 1
    stop_strings: tuple[str, ...] = ()
    includes_stop: bool = False  # the text keeps the stop string, or the stop token that the request named
    skips_special_tokens: bool = False
    streamed: bool = False
    keeps_stream: bool = False  # it is held until its end, as an unstreamed reply is
    echoes_prompt: bool = False  # the first update has the prompt's tokens
    lists_tokens: bool = False  # updates have each token, with its logprob if the model's engines give those
    tokenizes: bool = False  # updates have the text and the origin of each token of the prompt and the reply
    tool_choice: ToolChoice = ToolChoice()
    loaded_tools: tuple[Tool, ...] = ()  # they can be called too, but a result in the history has their definitions
    reasoning_effort: str | None = None
    max_reasoning_tokens: int | None = None
    includes_reasoning: bool = True  # if not, the model still reasons
    trim_history: bool = False
    exact_turns: bool = True
    unfinished_ids: tuple[int, ...] = ()  # from the truncation of the message that is continued
    # What the endpoint calls these, for error messages:
    prompt_parameter: str = "messages"
    schema_parameter: str = "response_format"


class Job(JobOptions, frozen=True, kw_only=True):
    """As the client gave it."""

    model: str
    preferred_model: str | None = None  # which side of a split, if `model` still leads to it
    settings: SamplingSettings = SamplingSettings()
    given: tuple[str, ...] = ()  # the parameters that the request named, which `defaults` leave alone
    stop_loops: bool | None = None  # None: as the model is configured
    priority: int | None = None  # None: the key's
    is_comparable: bool = False  # a later request may ask how it differs from this one
    compare_with: str | None = None  # the id of such an earlier reply
    notices: Notices = ()  # of what the translation left out

    @property
    def ids_parameter(self) -> str | None:
        """A parameter that holds token ids, if the request has one."""
        has_id_prompt = isinstance(self.input, Texts) and any(isinstance(each, list) for each in self.input.prompts)
        given = {
            self.prompt_parameter: has_id_prompt,
            "logit_bias": self.sampling.logit_bias,
            "stop_token_ids": self.sampling.stop_token_ids,
            "unfinished_ids": self.unfinished_ids,
        }
        return next((name for name, ids in given.items() if ids), None)

    def shared_fields(self) -> dict[str, Any]:
        return dict(zip(JobOptions.__struct_fields__, astuple(self), strict=False))


class ResolvedJob(JobOptions, frozen=True, kw_only=True):
    """As one model gets it: `sampling` is whole, and nothing is left to a default."""

    adapter: str | None
    cache_salt: str | None  # the key's and the client's together, in hex. `sampling` has only the client's
    stop_loops: bool
    configured_limit: int | None
    limit_setting: str | None = None  # where that stands in the configuration
    template_defaults: dict[str, Any] | None  # variables that yield to those of `reasoning_effort`
    tools: dict[str, Tool]  # by name
    client_variables: frozenset[str] = frozenset()  # the template variables that the request itself set
    needs_grammar: bool

    @property
    def callable_tools(self) -> list[str]:
        only, allowed = self.tool_choice.only, self.tool_choice.allowed
        return [only] if only else [name for name in self.tools if allowed is None or name in allowed]

    @property
    def held_per_token(self) -> int:
        """Rough bytes of memory for each token of the reply, until the request ends."""
        if self.streamed and not self.keeps_stream:
            return 0
        listed = 0 if self.sampling.logprobs is None and not self.lists_tokens else 1 + (self.sampling.logprobs or 0)
        return _TOKEN_BYTES + LISTED_TOKEN_BYTES * listed

    def schema_of(self, tool: str) -> Schema:
        schema: Schema = self.tools[tool]["function"].get("parameters", {})
        return schema


class Usage(Struct):
    prompt_tokens: int = 0
    cached_tokens: int | None = None  # None if the engine does not tell, or the key may not know
    completion_tokens: int = 0
    reasoning_tokens: int = 0
