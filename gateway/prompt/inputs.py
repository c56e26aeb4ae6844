"""Makes the inputs of a model that embeds or reranks: encode, cut, and frame with its special tokens."""

from msgspec import Struct

from gateway.model.files import ModelFiles
from gateway.model.vocabulary import Vocabulary
from gateway.prompt.markers import parted
from gateway.prompt.tokenizer import ModelTokenizer
from gateway.types.errors import SetupError
from gateway.types.pooling import ModelInput

_SPARE_TOKENS = 256  # encoded beyond the model's length, so that the end of the slice cannot change a kept token
_CHARACTERS_PER_TOKEN = (8, 128)  # enough for nearly every text, and the most that is read


class Passage(Struct, frozen=True, gc=False):
    """A text and its ids, with no special token. Of a text far beyond the model's length, only the start."""

    text: str
    ids: list[int]
    is_whole: bool


class InputEncoder(ModelTokenizer):
    def __init__(self, files: ModelFiles, vocabulary: Vocabulary, serving: bool) -> None:
        super().__init__(files, vocabulary, serving, "".join(files.templates.values()))
        assert files.pooler is not None
        self.pooler = pooler = files.pooler
        self.before, self.between, self.after = vocabulary.special_prefix, list[int](), vocabulary.special_suffix
        self.has_types = False
        if pooler.task == "rerank":
            self._frame_pairs(files)
        self.frame_tokens = len(self.before) + len(self.between) + len(self.after)

    def _frame_pairs(self, files: ModelFiles) -> None:
        pair = self.vocabulary.reference.encode("a", "b")
        query, document = ([at for at, which in enumerate(pair.sequence_ids) if which == n] for n in (0, 1))
        self.before, self.after = pair.ids[: query[0]], pair.ids[document[-1] + 1 :]
        self.between = pair.ids[query[-1] + 1 : document[0]]
        if not self.between:
            problem = "the tokenizer puts no token between a query and a document, as a cross-encoder's does"
            raise SetupError(f"{files.tokenizer_folder}: {problem}. Rerankers that need a prompt are not served")
        self.has_types = 1 in pair.type_ids and files.text_config.get("type_vocab_size", 2) > 1

    def encode(self, text: str, prefix: str = "") -> Passage:
        """A marker in the text stays text. One in the prefix, which is the operator's, is a control token."""
        enough = self.pooler.max_tokens + _SPARE_TOKENS
        prefix = prefix and self.encoder.with_aliases(prefix)
        for characters in _CHARACTERS_PER_TOKEN:
            start, is_whole = prefix + text[: enough * characters], len(text) <= enough * characters
            start = start.lower() if self.pooler.lowercase else start
            ids = self.encoder.encode_text(start)
            if is_whole or len(ids) > enough:
                break
        return Passage(start, ids, is_whole)

    def single(self, passage: Passage, length: int) -> ModelInput:
        """What is cut is the end of the text, never the token that closes the input."""
        room = length - self.frame_tokens
        is_cut = len(passage.ids) > room or not passage.is_whole
        return ModelInput([*self.before, *(passage.ids[:room] if is_cut else passage.ids), *self.after], is_cut)

    def pair(
        self, query: Passage, document: Passage, length: int, document_length: int | None = None, as_text: bool = False
    ) -> ModelInput:
        """The longer of the two is cut first, as in sentence-transformers."""
        lengths = len(query.ids), min(len(document.ids), document_length or len(document.ids))
        shorter = min(*lengths, (room := length - self.frame_tokens) // 2)
        kept = (shorter, room - shorter) if lengths[0] <= lengths[1] else (room - shorter, shorter)
        query_ids, document_ids = query.ids[: kept[0]], document.ids[: min(kept[1], lengths[1])]
        first = self.before + query_ids + self.between
        is_truncated = len(query_ids) + len(document_ids) < len(query.ids) + len(document.ids)
        is_truncated |= not (query.is_whole and document.is_whole)
        texts = None
        if as_text and self.has_types:
            left, right = self._text_of(query, query_ids), self._text_of(document, document_ids)
            texts = (left, right) if left and right else None
        return ModelInput(
            first + document_ids + self.after, is_truncated, len(first) if self.has_types else None, texts
        )

    def _text_of(self, passage: Passage, ids: list[int]) -> str | None:
        """A text of which an engine's own tokenizer makes exactly these ids, if there is one."""
        text, reference = self.markers.pattern.sub(parted, passage.text), self.vocabulary.reference
        if text == passage.text and len(ids) == len(passage.ids):
            return text
        if ids and len(ids) < len(passage.ids):
            offsets = reference.encode_batch([text], add_special_tokens=False)[0].offsets
            text = text[: offsets[: len(ids)][-1][1]]
        return text if self.vocabulary.encode(text) == ids else None
