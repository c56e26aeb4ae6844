"""CTranslate2 in this process, for decoder-only models and for T5 and its kind."""

import hashlib
import tempfile
from pathlib import Path
from typing import Any

from gateway.backends.base import BackendContext, EngineInfo
from gateway.backends.embedded import log_loaded
from gateway.backends.threaded import Run, ThreadedBackend
from gateway.model.files import read_json, read_optional_json, read_text
from gateway.model.hub import commit_of, locate


class CTranslate2Backend(ThreadedBackend):
    extra = ("ctranslate2", "ctranslate2")
    # Its seed belongs to the process, and it has no hook for a grammar or a bias.
    unsupported = ("seed", "schema", "logit_bias", "logprobs", "frequency_penalty", "presence_penalty", "min_p")
    supported = ("cache_salt",)  # it keeps no prompts

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        self._engine: Any = None
        self._pieces: list[str] = []

    def load(self) -> EngineInfo:
        import ctranslate2

        config, translates = self.context.config, self.context.files.is_encoder_decoder
        folder = self._converted_folder()
        arguments = {
            "device": "cuda" if config.devices else "cpu",
            "device_index": list(config.devices) or 0,
            "compute_type": config.quantization or "default",
            "inter_threads": self.threads,
        }
        engine = ctranslate2.Translator if translates else ctranslate2.Generator
        self._engine = engine(str(folder), **arguments | config.engine_args)
        device = self._engine.device
        log_loaded(self.context, [device] if device == "cpu" else [f"{device}:{n}" for n in self._engine.device_index])
        self._pieces = _read_pieces(folder)
        settings = read_optional_json(folder / "config.json")
        return EngineInfo(
            context_length=self.context_length(),
            embedding_rows=len(self._pieces),
            pieces=dict(enumerate(self._pieces)),
            decoder_start=settings.get("decoder_start_token") if translates else None,
        )

    def _converted_folder(self) -> Path:
        """A converted model as it is. Any other is converted once, which needs torch."""
        from huggingface_hub import cached_assets_path, snapshot_download

        source, revision = self.context.weights
        folder = locate(source, revision)
        commit = commit_of(source, folder)
        if "architectures" not in read_optional_json(folder / "config.json"):
            return Path(snapshot_download(source, revision=commit)) if commit else folder
        quantization = self.context.config.quantization
        stamps = [] if commit else [path.stat().st_mtime_ns for path in sorted(folder.iterdir())]
        digest = hashlib.sha256(repr((folder, stamps, quantization)).encode()).hexdigest()[:16]
        converted = cached_assets_path("verbatim-gateway", "ctranslate2", "models") / digest
        if not converted.is_dir():
            from ctranslate2.converters import TransformersConverter

            with tempfile.TemporaryDirectory(dir=converted.parent) as scratch:
                output = Path(scratch) / "model"
                TransformersConverter(source, revision=commit).convert(str(output), quantization=quantization)
                output.rename(converted)
        return converted

    def run(self, run: Run) -> None:
        generation, sampling = run.generation, run.generation.sampling

        def on_step(step: Any) -> bool:
            run.emit(step.token_id)
            return run.over.is_set()

        # It takes pieces. Reading them from its own list makes it look up exactly our ids.
        prompt = [[self._pieces[id_] for id_ in generation.ids]]
        options = {
            "beam_size": 1,
            "callback": on_step,
            "end_token": sorted(generation.stop_ids) or None,
            "sampling_topk": min(sampling.top_k, len(self._pieces)) if sampling.temperature else 1,
            "sampling_topp": sampling.top_p,
            "sampling_temperature": sampling.temperature or 1,
            "repetition_penalty": sampling.repetition_penalty,
        }
        if self.context.files.is_encoder_decoder:
            # By default it cuts the input at 1,024 tokens, silently.
            self._engine.translate_batch(
                prompt, max_input_length=0, min_decoding_length=0, max_decoding_length=generation.max_tokens, **options
            )
        else:
            self._engine.generate_batch(
                prompt, include_prompt_in_result=False, max_length=generation.max_tokens, **options
            )


def _read_pieces(folder: Path) -> list[str]:
    for name in ("vocabulary", "shared_vocabulary"):
        if (folder / f"{name}.json").is_file():
            return read_json(folder / f"{name}.json", list[str])
        if (folder / f"{name}.txt").is_file():
            return read_text(folder / f"{name}.txt").removesuffix("\n").split("\n")
    raise ValueError(f"{folder} has no vocabulary.json or shared_vocabulary.json")
