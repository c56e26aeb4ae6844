"""The embedded engine: transformers' `generate()`, on a CPU or a GPU, one thread a request."""

import copy
import threading
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from gateway.backends.base import BackendContext, EngineInfo, Refusal, RejectedError
from gateway.backends.embedded import log_loaded
from gateway.backends.gpus import has_gpu
from gateway.backends.threaded import Run, ThreadedBackend
from gateway.model.adapter import read_adapters
from gateway.telemetry.logs import log
from gateway.types.generation import Sampling
from gateway.types.image import Image
from gateway.types.pooling import Batch, Pooled

_PREFILL_CHUNK = 512  # bounds the work between two chances to abort


class _AbortedError(Exception):
    """Unwinds `generate()` from inside a forward pass."""


class TransformersBackend(ThreadedBackend):
    extra = ("transformers", "local")
    quantizations = ("bitsandbytes-nf4",)
    tasks = ("generate", "embed", "rerank")
    adapter_fix = "Check that the adapter was trained on this model, and that it has only LoRA weights."
    takes_images = True
    forbids_tokens = True
    images_fix = "Check that transformers has a processor for this model. Some need torchvision installed."
    # It keeps no prompts, so any `cache_salt` is honoured.
    supported = ("typical_p", "prompt_logprobs", "regex", "choice", "grammar", "min_tokens", "ignore_eos", "cache_salt")

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        self._thread = threading.local()
        self._models: dict[str | None, Any] = {}  # by adapter
        self._adapter_errors: dict[str, str] = {}
        self._tokenizer: Any = None
        self._sampler: Any = None
        self._pooler: Any = None
        self._images: Any = None

    def load(self) -> EngineInfo:
        import torch
        import transformers

        files = self.context.files
        if has_gpu() and not torch.cuda.is_available():
            problem = f"there is an NVIDIA GPU, but torch {torch.__version__} cannot use it"
            fix = "install a CUDA build of torch, and a driver for it: CUDA 13 needs driver 580 or later"
            log.warning("gpu_unusable", model=self.context.model.name, problem=problem, fix=fix)
        model = self._load_pooler() if files.pooler else self._load_generator()
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(files.tokenizer_folder)
        log_loaded(self.context, sorted({str(weights.device) for weights in model.parameters()}))
        return EngineInfo(
            context_length=self.context_length(),
            adapters=frozenset(filter(None, self._models)),
            adapter_errors=self._adapter_errors,
            embedding_rows=model.get_input_embeddings().num_embeddings,
            pieces={id_: piece for piece, id_ in self._tokenizer.get_vocab().items()},
        )

    def _load_generator(self) -> Any:
        import torch
        import transformers
        from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

        from gateway.backends.torch_images import TorchImages
        from gateway.backends.torch_sampler import SamplerFactory

        files = self.context.files
        source, revision = self.context.weights
        loader = transformers.AutoModelForSeq2SeqLM if files.is_encoder_decoder else transformers.AutoModelForCausalLM
        if files.has_vision and files.config.get("model_type") in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
            loader, self._images = transformers.AutoModelForImageTextToText, TorchImages(self.context)
        model = loader.from_pretrained(source, revision=revision, **self._load_arguments())
        # A fresh config, because the model's own may hold a length limit, beams or sampling values.
        start = model.generation_config.decoder_start_token_id
        model.generation_config = transformers.GenerationConfig(decoder_start_token_id=start)
        self._models, self._adapter_errors = {None: model}, {}
        for adapter in read_adapters(self.context.model, files):
            try:
                self._models[adapter.name] = _with_adapter(model, adapter.folder)
            except Exception as error:
                self._adapter_errors[adapter.name] = f"peft did not load it: {str(error)[:300]}"
        for stack in (module for each in self._models.values() for module in each.modules()):
            if isinstance(stack, torch.nn.ModuleList):
                for layer in stack:
                    layer.register_forward_pre_hook(self._abort_if_over)
        self._sampler = SamplerFactory(self.context.vocabulary)
        return model

    def _load_pooler(self) -> Any:
        from gateway.backends.torch_pooler import TorchPooler

        self._pooler = TorchPooler(self.context, self._load_arguments())
        return self._pooler.model

    def _load_arguments(self) -> dict[str, Any]:
        import torch
        from transformers import BitsAndBytesConfig

        config = self.context.config
        on_gpu = bool(config.devices) or torch.cuda.is_available()
        # Half precision is emulated, and several times slower, on most processors.
        arguments: dict[str, Any] = {"dtype": "auto" if on_gpu else torch.float32}
        arguments["device_map"] = "auto" if on_gpu else "cpu"
        if config.devices:
            arguments["max_memory"] = {device: torch.cuda.mem_get_info(device)[0] for device in config.devices}
        if config.quantization:
            arguments["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_compute_dtype=torch.float16 if on_gpu else torch.float32,
            )
        return arguments | config.engine_args

    async def tokenize(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    async def count_image(self, image: Image) -> int:
        inputs = await self.in_thread(lambda _: self._with_images([image.placeholder], (image,)))
        return int(inputs["input_ids"].shape[1])

    def _with_images(self, ids: list[int], images: tuple[Image, ...]) -> Any:
        if self._images is None:
            raise RejectedError("transformers loads this model without its vision encoder")
        return self._images.inputs(ids, images)

    async def pool(self, batch: Batch) -> Pooled:
        return Pooled(await self.in_thread(partial(self._pooler.run, batch)))

    def refusal(self, sampling: Sampling) -> Refusal | None:
        if sampling.prompt_logprobs is not None and self.context.files.is_encoder_decoder:
            return Refusal("prompt_logprobs", "an encoder gives its input no probabilities")
        return super().refusal(sampling)

    def run(self, run: Run) -> None:
        import torch

        self._thread.run = run
        model = self._models[run.generation.adapter]
        prompt = torch.tensor([run.generation.ids], device=model.device)
        chunked = prompt.shape[1] > _PREFILL_CHUNK and not self.context.files.is_encoder_decoder
        inputs = {"attention_mask": torch.ones_like(prompt)}
        if images := run.generation.images:  # a chunk would get all the pixels, and only some of their tokens
            inputs, chunked = self._with_images(run.generation.ids, images).to(prompt.device, model.dtype), False
            prompt = inputs.pop("input_ids")
            run.prompt_tokens = prompt.shape[1]

        def is_over(ids: Any, _scores: Any, **_: Any) -> Any:
            return torch.full((1,), run.over.is_set(), device=ids.device)

        with suppress(_AbortedError):
            if (alternatives := run.generation.sampling.prompt_logprobs) is not None:
                self._score_prompt(model, run, prompt, alternatives)
            model.generate(
                prompt,
                **inputs,
                max_new_tokens=run.generation.max_tokens,
                do_sample=False,  # the sampler has chosen already
                logits_processor=[self._sampler.for_run(run)],
                stopping_criteria=[is_over],
                prefill_chunk_size=_PREFILL_CHUNK if chunked else None,
            )

    def _score_prompt(self, model: Any, run: Run, prompt: Any, alternatives: int) -> None:
        """A pass of its own, because `generate()` keeps only the last token's logits."""
        import torch

        from gateway.backends.torch_sampler import logprobs_of

        run.prompt_logprobs, cache = [], None
        with torch.inference_mode():
            for start in range(0, prompt.shape[1] - 1, _PREFILL_CHUNK):
                targets = run.generation.ids[start + 1 : start + 1 + _PREFILL_CHUNK]
                output = model(prompt[:, start : start + len(targets)], past_key_values=cache, use_cache=True)
                cache = output.past_key_values
                for logits, target in zip(output.logits[0], targets, strict=True):
                    run.prompt_logprobs.append(logprobs_of(logits, target, alternatives))

    def _abort_if_over(self, *_: Any) -> None:
        if self._thread.run.over.is_set():
            raise _AbortedError


def _with_adapter(model: Any, folder: Path) -> Any:
    """A second model on the same tensors. peft switches adapters for all threads at once, so each needs its own."""
    import peft

    if others := [name for name in peft.load_peft_weights(str(folder), device="cpu") if ".lora_" not in name]:
        raise ValueError(f"it would overwrite weights of the base model, such as {others[0]}")
    twin = copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")  # without them it would be the base model
        return peft.PeftModel.from_pretrained(twin, folder).get_base_model()
