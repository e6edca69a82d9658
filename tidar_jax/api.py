"""`load`, and the model it returns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any, Self, cast

import jax
from jax.sharding import Mesh

from tidar_jax.config.attention import AttentionBackend
from tidar_jax.config.decoding import GenerationConfig, WeightDType
from tidar_jax.config.errors import require, require_choice, require_range
from tidar_jax.config.mesh import MeshConfig
from tidar_jax.decoding.decoder import Decoder
from tidar_jax.decoding.loop import LONGEST_RUN, STREAMING_RUN, decode
from tidar_jax.decoding.prefill import make_requests
from tidar_jax.decoding.pricing import with_budgets
from tidar_jax.decoding.reader import PromptReader
from tidar_jax.decoding.result import Result, Update
from tidar_jax.decoding.scoring import score
from tidar_jax.model.device import decoding_execution, keep_compilations
from tidar_jax.model.execution import Execution
from tidar_jax.model.layers import Params
from tidar_jax.model.packing import pack
from tidar_jax.model.sharding import each_on, has_mesh, make_mesh
from tidar_jax.model.transformer import Transformer
from tidar_jax.storage.bundle import Bundle
from tidar_jax.storage.open import open_model
from tidar_jax.text.prompts import Prompt, is_prompt
from tidar_jax.text.tokenizer import Tokenizer

__all__ = ["Chat", "Model", "Result", "load"]

_TOKENS_THAT_REPAY_A_PROGRAM = 2000


def load(
    model: str | PathLike[str] | None = None,
    *,
    dtype: WeightDType | None = None,
    attention: AttentionBackend = "auto",
    tensor_parallel: int = 1,
    step: int | None = None,
    base: str | None = None,
) -> "Model":
    """Open a model for decoding.

    Args:
        model: A training run's folder, a drafter file, or a Hugging Face folder or id. Left out,
            SmolLM2-135M-Instruct with the bundled drafter.
        dtype: Of the weights. Left out, the fastest unquantised one on this device.
        attention: The attention kernel.
        tensor_parallel: How many devices share the weights and the cache.
        step: Which of a run's checkpoints. Left out, the newest.
        base: Where an adapter's base model is, if it has moved.
    """
    if dtype is not None:
        require_choice("dtype", dtype, WeightDType)
    require_range("tensor_parallel", tensor_parallel, 1)
    keep_compilations()
    with jax.set_mesh(make_mesh(MeshConfig(tensor=tensor_parallel), jax.local_devices())):
        execution = decoding_execution(None if dtype == "int8" else dtype, attention)
        bundle = open_model(None if model is None else str(model), execution.dtype, step, base)
        return Model.of(replace(bundle, params=pack(bundle.params, execution, int8=dtype == "int8")), execution)


@dataclass(frozen=True, eq=False)
class Model:
    """A transformer with its weights and tokenizer. `options` below are the fields of GenerationConfig."""

    transformer: Transformer = field(repr=False)
    params: Params = field(repr=False)
    tokenizer: Tokenizer = field(repr=False)
    template_args: Mapping[str, Any] = field(default_factory=dict)
    mesh: Mesh | None = None

    @classmethod
    def of(cls, bundle: Bundle, execution: Execution) -> Self:
        transformer, mesh = Transformer(bundle.config, bundle.drafter, execution), jax.sharding.get_mesh()
        return cls(transformer, bundle.params, bundle.tokenizer, bundle.template_args, mesh if has_mesh() else None)

    def on_cpu_kernels(self) -> "Model":
        """Of a model with plain weights, as in training: a packed copy if the CPU kernels can run, or else itself."""
        with jax.set_mesh(self.mesh):
            execution = decoding_execution(self.transformer.execution.dtype)
        if not execution.on_cpu_kernels or self.transformer.execution.on_cpu_kernels:
            return self
        params = pack(dict(self.params), execution)
        return replace(self, transformer=self.transformer.clone(execution=execution), params=params)

    def generate(self, prompts: Prompt | Sequence[Prompt], **options: Any) -> Any:
        """A Result for one prompt (text, messages or token ids), or a list of them for a list of prompts."""
        if is_prompt(prompts):
            return self.generate([cast(Prompt, prompts)], **options)[0]
        require(not isinstance(prompts, Mapping), "give a message inside a list")
        updates = self.updates(cast(Sequence[Prompt], prompts), passes=LONGEST_RUN, **options)
        results = {update.index: update.result for update in updates if update.result}
        return [results[index] for index in range(len(results))]

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """Pieces of text that join to `generate`'s."""
        return (update.text for update in self.updates([prompt], **options) if update.text)

    def chat(self, system: str | None = None, **options: Any) -> "Chat":
        """A conversation that keeps its KV cache from turn to turn."""
        messages = [] if system is None else [{"role": "system", "content": system}]
        return Chat(self, messages, options, self.reader())

    def updates(
        self,
        prompts: Sequence[Prompt],
        *,
        passes: int = STREAMING_RUN,
        seeds: Sequence[int | None] | None = None,
        template_args: Mapping[str, Any] | None = None,
        reader: PromptReader | None = None,
        one_off: bool = False,
        **options: Any,
    ) -> Iterator[Update]:
        """Text and results in any order, at least every `passes` passes: what `generate` and `stream` are made of."""
        config, reader = GenerationConfig.of(options), reader or self.reader()
        encoded = [self.encode(prompt, raw=config.raw, template_args=template_args) for prompt in prompts]
        requests = make_requests(self.transformer, encoded, config, seeds)
        is_brief = one_off and len(prompts) * config.max_new_tokens < _TOKENS_THAT_REPAY_A_PROGRAM
        decoder = Decoder.create(self.transformer, self.tokenizer, config, is_brief)
        with jax.set_mesh(self.mesh):
            decoder, prices = with_budgets(self.params, decoder, config, requests)
        return each_on(self.mesh, decode(reader, decoder, prices, self.tokenizer, requests, config, passes))

    def score(
        self, prompt: Prompt, continuation: str, *, raw: bool = False, template_args: Mapping[str, Any] | None = None
    ) -> float:
        """The causal log-likelihood of `continuation` after `prompt`, in nats."""
        encoded = self.encode(prompt, raw=raw, template_args=template_args)
        with jax.set_mesh(self.mesh):
            return score(self.reader(), encoded, self.tokenizer.encode(continuation)).log_likelihood

    def encode(self, prompt: Prompt, *, raw: bool = False, template_args: Mapping[str, Any] | None = None) -> list[int]:
        """The prompt's token ids, through the chat template with the arguments the drafter was trained with."""
        return self.tokenizer.encode_prompt(
            prompt, raw=raw, template_args={**self.template_args, **(template_args or {})}
        )

    def decoder(self, prompts: Sequence[Sequence[int]] = (), **options: Any) -> Decoder:
        """What the functional core's `prefill` needs to know about this model and a method."""
        config = GenerationConfig.of(options)
        decoder = Decoder.create(self.transformer, self.tokenizer, config)
        with jax.set_mesh(self.mesh):
            return with_budgets(self.params, decoder, config, make_requests(self.transformer, prompts, config, None))[0]

    def reader(self) -> PromptReader:
        return PromptReader(self.params, self.transformer)


@dataclass(eq=False)
class Chat:
    """`messages` may be edited between turns. A turn that fails or is abandoned leaves them as they were."""

    model: Model = field(repr=False)
    messages: list[dict[str, Any]]
    options: dict[str, Any]
    _reader: PromptReader = field(repr=False)

    def send(self, text: str) -> Result:
        *_, last = self.updates(text, LONGEST_RUN)
        return cast(Result, last.result)

    def stream(self, text: str) -> Iterator[str]:
        return (update.text for update in self.updates(text) if update.text)

    def updates(self, text: str, passes: int = STREAMING_RUN) -> Iterator[Update]:
        asked = [*self.messages, {"role": "user", "content": text}]
        for update in self.model.updates([asked], passes=passes, reader=self._reader, **self.options):
            if update.result:
                self.messages[:] = [*asked, {"role": "assistant", "content": update.result.text}]
            yield update
