"""`load`, and the model it returns."""

import itertools
import statistics
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self, cast

import jax
import numpy as np
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh

from tidar_jax.config.decoding import AttentionBackend, GenerationConfig, WeightDType
from tidar_jax.config.errors import InputError, plain, require, require_choice, require_range, whole_number
from tidar_jax.config.folders import Output
from tidar_jax.config.mesh import MeshConfig
from tidar_jax.config.model import DrafterConfig
from tidar_jax.decoding.adaptive import with_budgets
from tidar_jax.decoding.drafters import Drafter, LookupDrafter, MaskDrafter
from tidar_jax.decoding.engine import LONGEST_RUN, Engine
from tidar_jax.decoding.methods import Method, named_method
from tidar_jax.decoding.requests import Request, Result, Update, make_requests
from tidar_jax.decoding.rollout import RolloutFunction
from tidar_jax.decoding.scoring import score
from tidar_jax.decoding.state import DecodeConfig
from tidar_jax.decoding.step import PrefixCache
from tidar_jax.model.transformer import Transformer, fresh_drafter, plain_shapes
from tidar_jax.model.weights import Params, fits_bfloat16, is_quantized, pack, pack_layers, unpack, unstack_layers
from tidar_jax.ops.device import Execution, choose_execution, decoding_execution, running_on, training_dtype, usual_rows
from tidar_jax.ops.sharding import has_mesh, make_mesh, require_our_axes
from tidar_jax.storage.export import write_model
from tidar_jax.storage.open import open_model, with_bundled_drafter
from tidar_jax.storage.pretrained import Bundle
from tidar_jax.text.prompts import Message, Prompt, is_prompt, seed_of
from tidar_jax.text.tokenizer import Tokenizer

__all__ = ["Chat", "Model", "Result", "load"]

_TOKENS_THAT_REPAY_A_PROGRAM = 2000
_USUAL_ROLLOUTS = 8
_ONE_ANSWER = "n applies to generate and updates, and this gives one answer"
_OF_AN_ENGINE = {"method", "drafter", "block_size", "rows", "plain_drafts", "batch_size"}


def load(
    model: str | PathLike[str] | None = None,
    *,
    dtype: WeightDType | None = None,
    attention: AttentionBackend = "auto",
    tensor_parallel: int = 1,
    step: int | None = None,
    base: str | None = None,
    fine_tune: str | PathLike[str] | None = None,
    mesh: Mesh | None = None,
) -> "Model":
    """Open a model for decoding.

    Args:
        model: A training run's folder, a drafter file, or a Hugging Face folder or id. Left out,
            SmolLM2-135M-Instruct. A model that has a bundled drafter gets it.
        dtype: Of the weights. Left out, the fastest unquantised one on this device.
        attention: The attention kernel.
        tensor_parallel: How many devices share the weights and the cache.
        step: Which of a run's checkpoints. Left out, the newest.
        base: Where an adapter's base model is, if it has moved.
        fine_tune: A fine-tune of that base model, to draft for in its place. The output is then the fine-tune's.
        mesh: Your own, in place of `tensor_parallel`. Its axes must be among data, fsdp and tensor.
    """
    if dtype is not None:
        require_choice("dtype", dtype, WeightDType)
    tensor_parallel, step = whole_number("tensor_parallel", tensor_parallel), plain(step)
    require_range("tensor_parallel", tensor_parallel, 1)
    require(mesh is None or tensor_parallel == 1, "give mesh or tensor_parallel, not both")
    require_our_axes(mesh)
    with running_on(mesh or make_mesh(MeshConfig(tensor=tensor_parallel), jax.local_devices())):
        name, tuned = (None if path is None else str(path) for path in (model, fine_tune))
        bundle = with_bundled_drafter(open_model(name, decoding_execution(dtype, attention).dtype, step, base, tuned))
        execution = decoding_execution(dtype, attention, bundle.config)
        return Model.of(replace(bundle, params=pack_layers(bundle.params, execution, int8=dtype == "int8")), execution)


@dataclass(frozen=True, eq=False)
class Model:
    """A transformer with its weights and tokenizer.

    `options` below are the fields of GenerationConfig, and the `system`, `tools` and `template_args` of `encode`.
    `method` may also be a `Method`, and `drafter` a `Drafter`.
    """

    transformer: Transformer = field(repr=False)
    params: Params = field(repr=False)
    tokenizer: Tokenizer = field(repr=False)
    template_args: Mapping[str, Any] = field(default_factory=dict)
    mesh: Mesh | None = None
    _warm: set[Hashable] = field(default_factory=set, repr=False, init=False)

    @classmethod
    def of(cls, bundle: Bundle, execution: Execution) -> Self:
        transformer, mesh = Transformer(bundle.config, bundle.drafter, execution), jax.sharding.get_mesh()
        return cls(transformer, bundle.params, bundle.tokenizer, bundle.template_args, mesh if has_mesh() else None)

    def on_cpu_kernels(self) -> "Model":
        """Of a model with plain weights, as in training: a packed copy if the CPU kernels can run, or else itself."""
        with running_on(self.mesh):
            execution = decoding_execution(self.transformer.execution.dtype)
        if not execution.on_cpu_kernels or self.transformer.execution.on_cpu_kernels:
            return self
        if fits_bfloat16(self.params):  # half the bytes, and the same output
            execution = replace(execution, dtype="bfloat16")
        params = pack_layers(dict(self.params), execution)
        return replace(self, transformer=self.transformer.clone(execution=execution), params=params)

    def weights(self) -> Params:
        """A copy of the weights in the plain form, which training takes: nested dicts, with the layers stacked."""
        with running_on(self.mesh):
            config, drafter = self.transformer.config, self.transformer.drafter
            return unpack(self.params, config, drafter.lora_rank if drafter else 0)

    def with_weights(self, weights: Params) -> "Model":
        """This model with a copy of other plain weights, in its own dtype. A collection that is left out stays."""
        transformer, execution = self.transformer, self.transformer.execution
        with running_on(self.mesh):
            if execution.joins_lora and not weights.keys() >= self.params.keys():
                weights = self.weights() | weights
        shapes_of_all = plain_shapes(transformer.config, transformer.drafter)
        wanted = flatten_dict({name: shapes_of_all.get(name, {}) for name in weights}, sep="/")
        given = flatten_dict(weights, sep="/")
        for name in sorted(wanted.keys() | given.keys()):
            shapes = [np.shape(each[name]) if name in each else "absent" for each in (given, wanted)]
            require(shapes[0] == shapes[1], f"the weight {name} is {shapes[0]}, and in this model {shapes[1]}")
        with running_on(self.mesh):
            model = replace(self, params=self.params | pack(weights, execution, is_quantized(self.params)))
        model._warm.update(self._warm)
        return model

    def with_drafter(self, seed: int = 0, **settings: Any) -> "Model":
        """This model with an untrained drafter. `settings` are those of a config's `drafter` block."""
        transformer = self.transformer.clone(drafter=DrafterConfig(**settings))
        model, weights = replace(self, transformer=transformer), self.weights()
        with running_on(self.mesh):
            weights["drafter"] = fresh_drafter(model.trainable(), weights["params"], jax.random.key(seed))
        return model.with_weights(weights)

    def trainable(self, remat: bool = False, attention: AttentionBackend = "auto") -> Transformer:
        """The transformer that takes plain weights and can be differentiated."""
        shape = self.transformer.config if jax.device_count() == 1 else None  # the caller may shard it in any way
        return self.transformer.clone(execution=choose_execution(training_dtype(None), attention, shape)).scanned(remat)

    def export(self, output_dir: str | PathLike[str]) -> Path:
        """Write this model as a Hugging Face folder with its drafter inside, which `load` opens."""
        output, (config, drafter) = Output("export", output_dir), (self.transformer.config, self.transformer.drafter)
        params = unstack_layers(jax.device_get(self.weights()))
        write_model(output, Bundle(config, params, self.tokenizer, None, drafter, dict(self.template_args)))
        return output.folder

    def generate(self, prompts: Prompt | Sequence[Prompt], **options: Any) -> Any:
        """A Result for one prompt (text, messages, token ids or a record), or a list of them for a list of prompts.

        With `n`, each Result is replaced by a list of that many.
        """
        updates = self.updates(prompts, passes=LONGEST_RUN, **options)
        ended = {update.index: update.result for update in updates if update.result}
        results: list[Any] = [ended[index] for index in range(len(ended))]
        if options.get("n") is not None:
            results = list(map(list, itertools.batched(results, whole_number("n", options["n"]))))
        return results[0] if is_prompt(prompts) else results

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """Pieces of text that join to `generate`'s."""
        require(options.get("n") is None, _ONE_ANSWER)
        return (update.text for update in self.updates([prompt], **options) if update.text)

    def chat(self, system: str | None = None, **options: Any) -> "Chat":
        """A conversation that keeps its KV cache from turn to turn."""
        require(options.get("n") is None, _ONE_ANSWER)
        messages = [] if system is None else [{"role": "system", "content": system}]
        return Chat(self, messages, options, self.prefix_cache())

    def updates(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        passes: int | None = None,
        seeds: Sequence[int | None] | None = None,
        prefix: PrefixCache | None = None,
        one_off: bool = False,
        **options: Any,
    ) -> Iterator[Update]:
        """Text and results in any order, at least every `passes` passes: what `generate` and `stream` are made of.

        Args:
            passes: Left out, 0.15 seconds' worth on the CPU kernels, 16 on an accelerator, and otherwise 4.
            prefix: From `prefix_cache`. It brings what earlier calls have read.
            one_off: The process makes no other call, so a short job need not load programs ahead of their use.
        """
        if passes is not None:
            require_range("passes", whole_number("passes", passes), 1)
        decoder, options = self._decoder(**options)
        config, requests = self._requests([prompts] if is_prompt(prompts) else list(plain(prompts)), seeds, **options)
        if not requests:
            return iter(())
        is_lazy = one_off and len(requests) * config.max_new_tokens < _TOKENS_THAT_REPAY_A_PROGRAM
        batch_size, longest, usual = _sizes(requests, config)
        engine = self._engine(decoder, [batch_size], longest, usual, prefix=prefix, is_lazy=is_lazy)
        for request in requests:
            engine.add(request)
        return _until_idle(engine, passes)

    def engine(
        self, max_length: int = 2048, *, elastic: bool = False, prefix: PrefixCache | None = None, **options: Any
    ) -> Engine:
        """A batch that requests can join and leave. Options that concern one request are defaults for `submit`.

        Args:
            max_length: The most tokens in a request's prompt and output together.
            elastic: Also keep batches of 1, 2, 4 and so on, for when there are few requests. It doubles the memory.
        """
        require_range("max_length", max_length := whole_number("max_length", max_length), 2)
        decoder, defaults = self._decoder(**options)
        config, _ = self._requests([], None, **defaults)

        def request_of(prompt: Prompt, **own: Any) -> Request:
            for name in own.keys() & _OF_AN_ENGINE:
                raise InputError(f"{name} is set for a whole engine, and not for a request")
            require((defaults | own).get("n") is None, _ONE_ANSWER)
            return self._requests([prompt], None, **defaults | own)[1][0]

        sizes = [*(2**power for power in range((config.batch_size - 1).bit_length() * elastic)), config.batch_size]
        return self._engine(decoder, sizes, min(max_length, self.transformer.config.context), 0, request_of, prefix)

    def rollout_function(self, **options: Any) -> RolloutFunction:
        """A pure function from weights, padded prompts, their mask and a key to tokens and their log-probabilities."""
        for name in options.keys() & {"stop", "seed", "n", "batch_size", "raw", "top_logprobs"}:
            raise InputError(f"a rollout function has no option {name}")
        options["logprobs"] = True
        decoder, options = self._decoder(**options)
        if not decoder.budgets:  # nothing can be timed inside a caller's program
            rows = max(usual_rows(self.transformer.execution) // _USUAL_ROLLOUTS, 1)
            decoder = replace(decoder, method=replace(decoder.method, budgets=(rows,)))
        plain = choose_execution(training_dtype(None))
        return RolloutFunction(decoder, plain, GenerationConfig.of(options | {"seed": 0}))

    def score(self, prompt: Prompt, continuation: str | Sequence[int], **options: Any) -> float:
        """The causal log-likelihood of `continuation` after `prompt`, in nats. `options` are those of `encode`."""
        ids = self.tokenizer.encode_continued(prompt, continuation, **self._prompt_options(**options))
        with running_on(self.mesh):
            return score(self.prefix_cache(), *ids).log_likelihood

    def encode(self, prompt: Prompt, **options: Any) -> list[int]:
        """The prompt's token ids.

        Keyword Args:
            raw: Do not apply the chat template.
            system: A system prompt, unless the prompt has its own.
            tools: Their JSON schemas, unless the prompt is a record with its own.
            template_args: For the chat template, over those that the drafter was trained with.
        """
        return self.tokenizer.encode_prompt(prompt, **self._prompt_options(**options))

    def _prompt_options(self, template_args: Mapping[str, Any] | None = None, **options: Any) -> dict[str, Any]:
        args = {**self.template_args, **(template_args or {})}
        return {**options, "template_args": args, "limit": self.transformer.config.context}

    def decoder(self, prompts: Sequence[Sequence[int]] = (), **options: Any) -> DecodeConfig:
        """What the functional core's `prefill` needs to know about this model and a method."""
        decoder, options = self._decoder(**options)
        config, requests = self._requests(prompts or [[0]], None, **options)
        with running_on(self.mesh):
            return with_budgets(self.params, decoder, *_sizes(requests, config))[0]

    def prefix_cache(self, max_bytes: int = 0) -> PrefixCache:
        """For calls to share, as their `prefix`. It keeps the last text, and up to `max_bytes` of earlier ones."""
        require_range("max_bytes", max_bytes, 0)
        return PrefixCache(self.params, self.transformer, max_bytes)

    def _decoder(self, drafter: Drafter | None = None, **options: Any) -> tuple[DecodeConfig, dict[str, Any]]:
        """With its budgets perhaps still open, and the options less those that are objects."""
        require(isinstance(drafter, Drafter | None), "drafter must be an instance of a subclass of tidar_jax.Drafter")
        masks, method = (
            self.transformer.drafter,
            options.pop("method") if isinstance(options.get("method"), Method) else None,
        )
        config = GenerationConfig.of(
            {name: options[name] for name in options.keys() & {*_OF_AN_ENGINE, "logprobs", "top_logprobs"}}
        )
        require(not (method and (config.rows or config.block_size)), "a Method brings its own rows and block_size")
        if not (masks or drafter or config.plain_drafts):
            drafter = LookupDrafter()
        method = method or named_method(config, masks, drafter is not None and not drafter.reads_masks)
        slots = masks.block_size if masks else 0
        require(
            method.block_size <= slots, f"the method has blocks of {method.block_size} masks, and the model {slots}"
        )
        if method.budgets == (1,):
            drafter = None
        else:
            uses_head = bool(masks and masks.head_width) and not config.plain_drafts
            drafter = drafter or MaskDrafter(uses_head, method.wants_chain)
            require(
                method.block_size or not drafter.reads_masks, "the method has no masks, so it needs another drafter"
            )
        vocab_size = min(self.tokenizer.vocab_size, self.transformer.config.vocab_size)
        top = min(config.top_logprobs, vocab_size) if config.logprobs else None
        return DecodeConfig(self.transformer, vocab_size, self.tokenizer.eos_ids, method, drafter, top), options

    def _requests(
        self,
        prompts: Sequence[Any],
        seeds: Sequence[int | None] | None,
        system: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_args: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> tuple[GenerationConfig, list[Request]]:
        config = GenerationConfig.of(options)
        how = {"raw": config.raw, "system": system, "tools": tools, "template_args": template_args}
        encoded = [self.encode(prompt, **how) for prompt in prompts]
        seeds = list(map(seed_of, prompts)) if seeds is None else plain(seeds)
        require(isinstance(seeds, Sequence), "seeds must be a list, with one for each prompt")
        return config, make_requests(self.transformer.config, encoded, config, seeds)

    def _engine(
        self,
        decoder: DecodeConfig,
        batch_sizes: Sequence[int],
        max_length: int,
        usual_prompt: int,
        request_of: Any = None,
        prefix: PrefixCache | None = None,
        is_lazy: bool = False,
    ) -> Engine:
        with running_on(self.mesh):
            plans = {size: with_budgets(self.params, decoder, size, max_length, usual_prompt) for size in batch_sizes}
        prefix = prefix.for_weights(self.params, self.transformer) if prefix else self.prefix_cache()
        return Engine(
            prefix,
            plans,
            self.tokenizer,
            request_of,
            max_length=max_length,
            mesh=self.mesh,
            warm=self._warm,
            is_lazy=is_lazy,
        )


def _sizes(requests: Sequence[Request], config: GenerationConfig) -> tuple[int, int, int]:
    """The batch, the longest request, and the usual prompt."""
    usual_prompt = int(statistics.fmean(len(request.prompt) for request in requests))
    return min(config.batch_size, len(requests)), max(request.limit for request in requests), usual_prompt


def _until_idle(engine: Engine, passes: int | None) -> Iterator[Update]:
    while len(engine):
        for update in engine.step(passes):
            require(not update.error, str(update.error))
            yield update


@dataclass(eq=False)
class Chat:
    """`messages` may be edited between turns. A turn that fails or is abandoned leaves them as they were.

    A turn answers the messages as they are when it starts, and is added to them when it ends.
    """

    model: Model = field(repr=False)
    messages: list[Message]
    options: dict[str, Any]
    _prefix: PrefixCache = field(repr=False)
    _answers: list[str] = field(default_factory=list, repr=False)

    def send(self, text: str) -> Result:
        *_, last = self.updates(text, LONGEST_RUN)
        return cast(Result, last.result)

    def stream(self, text: str) -> Iterator[str]:
        return (update.text for update in self.updates(text) if update.text)

    def updates(self, text: str, passes: int | None = None) -> Iterator[Update]:
        asked = {"role": "user", "content": text}
        prompt = [*map(self._as_generated, self.messages), asked]
        for update in self.model.updates([prompt], passes=passes, prefix=self._prefix, **self.options):
            if update.result:
                self._answers.append(update.result.text)
                self.messages += [asked, {"role": "assistant", "content": update.result.text}]
            yield update

    def _as_generated(self, message: Message) -> Message:
        """An answer has lost its special tokens. Any spelling of one, such as an echo of the user's, was text."""
        if message.get("role") == "assistant" and message.get("content") in self._answers:
            return message | {"content": self.model.tokenizer.template.escape(message["content"])}
        return message
