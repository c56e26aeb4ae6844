"""Reads a model's files into the tokenizer for its task."""

from gateway.config.schema import ModelConfig
from gateway.model.files import ModelFiles
from gateway.model.load import read_model_files
from gateway.model.spec import TokenizerSpec, read_spec
from gateway.model.vocabulary import Vocabulary
from gateway.prompt.inputs import InputEncoder
from gateway.prompt.prompter import Prompter

Contents = tuple[ModelFiles, TokenizerSpec]


def load_tokenizer(
    model: ModelConfig, *, serving: bool = True, contents: Contents | None = None
) -> Prompter | InputEncoder:
    """A command that makes a few prompts and exits is not `serving`, and loads in a third of the time."""
    files = contents[0] if contents else read_model_files(model)
    vocabulary = Vocabulary(contents[1] if contents else read_spec(files), files)
    return InputEncoder(files, vocabulary, serving) if files.pooler else Prompter(model, files, vocabulary, serving)
