"""All the checks that need no engine."""

from gateway.backends import require_able
from gateway.config.schema import ModelConfig
from gateway.prompt.inputs import InputEncoder
from gateway.prompt.prompter import Prompter
from gateway.verify import chat, configs, conversion, round_trip
from gateway.verify.pins import check_pins
from gateway.verify.pooling_files import check_frame, check_prefixes
from gateway.verify.replies import check_replies
from gateway.verify.report import Finding, with_accepted

CHECKS = (
    configs.check_special_tokens,
    configs.check_vocabulary_size,
    chat.check_markers,
    chat.check_unknown_token,
    chat.check_bos,
    chat.check_stop_tokens,
    chat.check_template,
    check_replies,
    round_trip.check_whitespace,
    round_trip.check_characters,
    round_trip.check_decoding,
    configs.check_sentencepiece,
    configs.check_legacy,
    conversion.check_conversion,
)
# A model that writes nothing needs no template, stop token or round trip: many fold case and spaces by design.
POOLING_CHECKS = (
    configs.check_special_tokens,
    configs.check_vocabulary_size,
    check_frame,
    configs.check_sentencepiece,
    conversion.check_conversion,
)


def verify_files(tokenizer: Prompter | InputEncoder, model: ModelConfig) -> list[Finding]:
    require_able(model, tokenizer.files)
    if isinstance(tokenizer, Prompter):
        findings = [check(tokenizer) for check in CHECKS]
    else:
        findings = [*(check(tokenizer) for check in POOLING_CHECKS), check_prefixes(tokenizer, model)]
    findings += [conversion.check_split_pattern(tokenizer, model), check_pins(tokenizer, model.pins)]
    return with_accepted(findings, model.accept)
