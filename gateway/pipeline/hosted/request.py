"""A job in the words of OpenAI's API. What that has no word for is refused, or left out with a notice."""

from gateway.config.schema import ModelConfig
from gateway.pipeline.as_request import CHAT, Json, as_request
from gateway.pipeline.image_urls import allowed_url, is_data_url
from gateway.telemetry.record import RequestRecord
from gateway.types.conversation import Conversation
from gateway.types.errors import unsupported
from gateway.types.job import Job, Texts

_OPENAIS = {
    *("model", "messages", "prompt", "suffix", "tools", "tool_choice", "parallel_tool_calls", "response_format"),
    *("n", "stop", "seed", "logit_bias", "temperature", "top_p", "frequency_penalty", "presence_penalty"),
    "reasoning_effort",
}
# Without one of these, the reply is not of the kind that was asked for. Any other only changes how it is sampled.
_ESSENTIAL = (
    *("structured_outputs", "continue_final_message", "add_generation_prompt", "add_special_tokens"),
    *("ignore_eos", "stop_token_ids", "return_token_ids", "echo", "truncate"),
)
_BEYOND_A_BODY = ("typical_p", "scaled_frequency_penalty", "watermark", "cache_salt", "return_token_ids")


def request_for(job: Job, model: ModelConfig, record: RequestRecord) -> tuple[str, Json]:
    """The job has its defaults, and no limit yet. A value that is still unset is left to the host."""
    assert model.upstream is not None
    path, body = as_request(job)
    extras = {name for name in body.keys() - _OPENAIS if body[name] or name != "stop_loops"}
    extras |= set(filter(job.sampling.uses, _BEYOND_A_BODY))
    extras |= {"echo"} if job.echoes_prompt else set()
    extras |= {"truncate"} if isinstance(job.input, Texts) and job.input.keep_last else set()
    if name := next(filter(extras.__contains__, _ESSENTIAL), None):
        parameter = job.schema_parameter if name == "structured_outputs" else name
        raise unsupported(parameter, "this model is hosted by someone else, and OpenAI's API cannot ask for that")
    if extras:
        record.notify("parameter_ignored")
    if isinstance(job.input, Conversation):
        for image in job.input.image_parts:  # the host would fetch it, perhaps from inside your own network
            if not is_data_url(image.url):
                allowed_url(image.url, model.images, image.place)

    sent = {name: value for name, value in body.items() if name in _OPENAIS}
    sent |= {"model": model.upstream.model, "stream": True, "stream_options": {"include_usage": True}}
    if (alternatives := job.sampling.logprobs) is not None:
        sent |= {"logprobs": True, "top_logprobs": alternatives} if path == CHAT else {"logprobs": alternatives}
    return path, sent
