"""Reads a model's files into the tokenizer for its task."""

from gateway.config.schema import ModelConfig
from gateway.model.load import read_model_files
from gateway.model.spec import read_spec
from gateway.model.vocabulary import Vocabulary
from gateway.prompt.inputs import InputEncoder
from gateway.prompt.prompter import Prompter


def load_tokenizer(model: ModelConfig, *, serving: bool = True) -> Prompter | InputEncoder:
    """A command that makes a few prompts and exits is not `serving`, and loads in a third of the time."""
    files = read_model_files(model)
    vocabulary = Vocabulary(read_spec(files), files)
    return InputEncoder(files, vocabulary, serving) if files.pooler else Prompter(model, files, vocabulary, serving)
