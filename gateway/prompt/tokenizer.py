"""What every model has, whether it chats or embeds: its vocabulary, its control tokens and an encoder."""

from collections.abc import Collection

from gateway.config.schema import BackendConfig, ModelConfig
from gateway.model.files import ModelFiles, token_ids
from gateway.model.vocabulary import Vocabulary
from gateway.prompt.encoder import Encoder
from gateway.prompt.limit import NO_LIMIT, PromptLimit
from gateway.prompt.markers import Markers
from gateway.types.errors import invalid
from gateway.types.prompt import Prompt
from gateway.types.provenance import Provenance, digest_of


def declared_stop_ids(files: ModelFiles, vocabulary: Vocabulary) -> frozenset[int]:
    configured = files.generation_config.get("eos_token_id", files.text_config.get("eos_token_id"))
    return frozenset(token_ids(vocabulary.id_of(files.special_token("eos_token"))) + token_ids(configured))


class ModelTokenizer:
    def __init__(
        self, files: ModelFiles, vocabulary: Vocabulary, serving: bool, source: str, in_replies: Collection[str] = ()
    ) -> None:
        """The added tokens that stand in the templates' `source` or `in_replies` count as control tokens."""
        self.files, self.vocabulary, self.template_source = files, vocabulary, source
        self.longest_token = max(map(len, vocabulary.table))  # in bytes
        self.markers = Markers(vocabulary, files, source, in_replies)
        self.marker_ids = frozenset(self.markers.ids.values())
        self.encoder = Encoder(vocabulary, self.markers, serving)
        self.stop_ids = self.declared_stop_ids = declared_stop_ids(files, vocabulary)

    def provenance(self, model: ModelConfig, backend: BackendConfig, adapter: str | None = None) -> Provenance:
        return Provenance.of(
            model=backend.model if backend.model and backend.in_process else model.model,
            commit=self.files.commit,
            tokenizer=self.vocabulary.digest,
            template=digest_of(self.template_source) if self.template_source else None,
            quantization=backend.quantization,
            adapter=adapter,
        )

    def from_text(self, text: str, *, add_special_tokens: bool = True, limit: PromptLimit = NO_LIMIT) -> Prompt:
        """The caller of /v1/completions writes the template, so its markers are control tokens."""
        limit.check_characters(len(text))
        ids = limit.encode(self.vocabulary.encode, text)
        pieces = self.markers.pattern.split(text)
        lost = any(map(self.encoder.losses.loses, pieces[::2]))
        ids = self._with_special_tokens(ids) if add_special_tokens else ids
        return Prompt(ids, pieces, self.files.is_encoder_decoder, notices=("characters_lost",) if lost else ())

    def from_ids(self, ids: list[int], parameter: str = "prompt") -> Prompt:
        if ids and not 0 <= min(ids) <= max(ids) < self.vocabulary.size:
            raise invalid(parameter, f"token ids must be between 0 and {self.vocabulary.size - 1}")
        return Prompt(ids, new_turn=self.files.is_encoder_decoder)

    def _with_special_tokens(self, ids: list[int]) -> list[int]:
        prefix, suffix = self.vocabulary.special_prefix, self.vocabulary.special_suffix
        if ids[: len(prefix)] != prefix:
            ids = prefix + ids
        # An EOS after a decoder's prompt would tell it that the text is over.
        if suffix and self.files.is_encoder_decoder and ids[-len(suffix) :] != suffix:
            ids = ids + suffix
        return ids
