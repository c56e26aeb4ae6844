"""What a client asks for and what it used, in the one form to which every endpoint translates."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import astuple

from gateway.types.conversation import Conversation, Tool
from gateway.types.generation import Sampling, Schema
from gateway.types.notice import Notices
from gateway.types.settings import SamplingSettings


class ToolChoice(Struct, frozen=True):
    mode: Literal["auto", "required"] = "auto"
    only: str | None = None  # the name of the one tool to call
    parallel: bool = True


class Texts(Struct, frozen=True):
    """Prompts that the caller has rendered, as text or as ids."""

    prompts: list[str | list[int]]
    add_special_tokens: bool = True
    keep_last: int | None = None  # tokens, of a prompt that has more


class JobOptions(Struct, frozen=True, kw_only=True):
    """What a job has both before and after it is resolved."""

    input: Conversation | Texts
    size: int  # of the request, in bytes
    sampling: Sampling = Sampling()  # its schema is the one for an answer
    max_tokens: int | None = None
    choices_per_prompt: int = 1
    stop_strings: tuple[str, ...] = ()
    includes_stop: bool = False  # the text keeps the stop string, or the stop token that the request named
    streamed: bool = False
    echoes_prompt: bool = False  # the first update has the prompt's tokens
    lists_tokens: bool = False  # updates have each token, with its logprob if the model's engines give those
    tool_choice: ToolChoice = ToolChoice()
    reasoning_effort: str | None = None
    max_reasoning_tokens: int | None = None
    trim_history: bool = False
    unfinished_ids: tuple[int, ...] = ()  # from the truncation of the message that is continued
    # What the endpoint calls these, for error messages:
    prompt_parameter: str = "messages"
    schema_parameter: str = "response_format"


class Job(JobOptions, frozen=True, kw_only=True):
    """As the client gave it."""

    model: str
    settings: SamplingSettings = SamplingSettings()
    stop_loops: bool | None = None  # None: as the model is configured
    priority: int | None = None  # None: the key's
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
    stop_loops: bool
    configured_limit: int | None
    template_defaults: dict[str, Any] | None  # variables that yield to those of `reasoning_effort`
    tools: dict[str, Tool]  # by name
    client_variables: frozenset[str] = frozenset()  # the template variables that the request itself set
    needs_grammar: bool

    @property
    def callable_tools(self) -> list[str]:
        return [self.tool_choice.only] if self.tool_choice.only else list(self.tools)

    def schema_of(self, tool: str) -> Schema:
        schema: Schema = self.tools[tool]["function"].get("parameters", {})
        return schema


class Usage(Struct):
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
