"""What a request needs of a replica, and why one cannot give it."""

from msgspec import Struct

from gateway.backends.base import Refusal
from gateway.prompt.limit import context_length_exceeded
from gateway.prompt.text_form import TextForm
from gateway.replicas.replica import Replica
from gateway.routing.prefixes import Affinity
from gateway.types.errors import ApiError, invalid, no_replica, unsupported
from gateway.types.generation import Sampling
from gateway.types.image import Image, added_tokens
from gateway.types.job import ResolvedJob


class Request(Struct, frozen=True, kw_only=True):
    """What the scheduler needs in order to give it a slot."""

    affinity: Affinity = Affinity((b"",), 0)  # by default the same for all, so load alone decides
    key_name: str | None = None
    spent: int = 0  # tokens that earlier generations of the same reply have written
    priority: int = 0  # the lowest goes first
    excluded: dict[Replica, str] = {}  # those that have had it, and would do no better again, each with the reason

    def refusal_by(self, replica: Replica) -> ApiError | None:
        return invalid(None, self.excluded[replica]) if replica in self.excluded else None

    def has_full_room_on(self, replica: Replica) -> bool:
        return True


class GenerationRequest(Request, frozen=True, kw_only=True):
    job: ResolvedJob
    ids: list[int]
    text: TextForm | None  # None: a backend that takes text cannot be given this prompt
    sampling: Sampling
    max_tokens: int | None  # what is left of the job's
    images: tuple[Image, ...] = ()
    refusals: dict[str, Refusal | None] = {}  # of this sampling, as far as they are known
    stop_strings: tuple[str, ...] = ()
    engine_may_stop: bool = False  # the stop strings apply to all that the model writes
    may_end_early: bool = False  # the gateway may have to take over at any token
    needs_grammar: bool = False  # for this generation or a later one of the same reply
    schema_parameter: str = "response_format"
    resumes: Replica | None = None  # the replica that began this reply, if its quantization must be kept

    def prompt_tokens_on(self, replica: Replica) -> int:
        if self.images:
            return len(self.ids) + added_tokens(self.images, replica.status.image_profile)
        return self.text.token_count if self.text and replica.backend.takes_text else len(self.ids)

    def refusal_by(self, replica: Replica) -> ApiError | None:
        if error := super().refusal_by(replica):
            return error
        if self.images and (error := image_refusal(replica, self.images)):
            return error
        kind = replica.config.type
        if kind not in self.refusals:
            self.refusals[kind] = replica.backend.refusal(self.sampling)
        if refusal := self.refusals[kind]:
            alternatives = "logprobs" if self.job.prompt_parameter == "prompt" else "top_logprobs"
            names = dict.fromkeys(("schema", "regex", "choice", "grammar"), self.schema_parameter)
            names |= {"alternatives": alternatives, "prompt_logprobs": "echo"}
            parameter = names.get(refusal.parameter, refusal.parameter)
            return unsupported(parameter, f"no replica of this model can serve it: {refusal.reason}")
        if replica.backend.takes_text and self.text is None:
            problem = (
                "this model's backend takes only text, and no text gives these tokens. "
                "A typed control marker, a missing BOS, or ids that the tokenizer would not produce can cause this"
            )
            return invalid(self.job.prompt_parameter, problem, "not_expressible_as_text")
        if self.resumes and self.resumes.config.quantization != replica.config.quantization:
            return invalid(None, "it has another quantization, and `resume_across_quantizations` is off")
        if self.job.adapter and self.job.adapter not in replica.status.adapters:
            lack = f"has not shown that it has the adapter `{self.job.adapter}`. /admin/status has the reason"
            return _not_yet(replica, lack)
        window, tokens = replica.window, self.prompt_tokens_on(replica)
        if window and tokens > window.max_prompt_tokens:
            limits = window.context_length, window.max_prompt_tokens
            return context_length_exceeded(f"{tokens} tokens", self.job.prompt_parameter, *limits)
        rows = replica.engine.embedding_rows if replica.engine else None
        if rows and rows < replica.backend.context.vocabulary.size and max(self.ids) >= rows:
            return invalid(self.job.prompt_parameter, f"has a token beyond the model's {rows} embeddings")
        if self.needs_grammar and (doubt := replica.status.grammar_problem):
            if doubt.status == "warning":
                problem = f"{replica.name} did not pass the check `grammar`. {doubt.cause} {doubt.fix}"
                return unsupported(self.schema_parameter, f"no replica of this model can serve it: {problem}")
            return _not_yet(replica, "has yet to pass the check `grammar`")
        return None

    def has_full_room_on(self, replica: Replica) -> bool:
        window = replica.window
        return window is None or window.room_after(self.prompt_tokens_on(replica)) >= (self.max_tokens or 1)


def image_refusal(replica: Replica, images: tuple[Image, ...] = ()) -> ApiError | None:
    """Why the replica gets no images, or not these, which it may not have counted."""
    if (profile := replica.status.image_profile) and all(profile in image.added_tokens for image in images):
        return None
    if not replica.backend.takes_images:
        problem = f"a {replica.config.type} backend takes none"
    elif doubt := replica.status.images_problem:
        problem = f"{replica.name} did not pass the check `images`. {doubt.fix}"
    else:
        return _not_yet(replica, "has not counted its images" if profile else "has yet to pass the check `images`")
    return invalid(None, f"No replica of this model takes images: {problem}", "unsupported_parameter")


def _not_yet(replica: Replica, lack: str) -> ApiError:
    return no_replica(f"No replica can serve this request now: {replica.name} {lack}.")
