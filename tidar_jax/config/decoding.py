"""The settings of loading, generating, serving and evaluating: flags of the commands, and keywords in Python."""

import contextlib
import ipaddress
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple, Self, get_args

from tidar_jax.config.errors import plain, require, require_choice, require_positive, require_range, whole_number

AttentionBackend = Literal["auto", "xla", "mosaic", "triton"]


Method = Literal["adaptive", "ar", "tidar", "anchor_bss", "anchor_lw", "unanchored"]
DType = Literal["float32", "bfloat16", "float16"]
WeightDType = Literal[DType, "int8"]
RuleOrder = Literal["confidence", "left_to_right"]

_WHOLE_NUMBERS = ("block_size", "rows", "max_new_tokens", "top_k", "seed", "batch_size", "n", "top_logprobs")
MOST_TOP_LOGPROBS = 20


@dataclass(frozen=True)
class GenerationConfig:
    """How to generate.

    Args:
        method: The decoding method. Left out: adaptive.
        block_size: K, up to the size the drafter was trained with, which is the default.
        rows: A fixed row budget for adaptive. Left out, it is chosen as decoding goes.
        beta: For tidar, the causal logits' share in the mix with the first mask's. Below 1 the output changes.
        plain_drafts: Draft from the masks alone, as the paper does: no draft head, nothing copied from the context.
        max_new_tokens: The most tokens to generate.
        temperature: 0 is greedy.
        top_k: Sample among this many tokens; 0 for all.
        top_p: Sample among the likeliest tokens that hold this much probability.
        min_p: Sample among tokens at least this likely, relative to the best.
        repetition_penalty: Above 1, discourages tokens already in the prompt or output.
        stop: Strings that end the output and are left out of it.
        seed: Each prompt's seed derives from this and its index. Left out, a fresh one.
        batch_size: How many prompts are decoded together.
        n: How many answers each prompt gets, as a list. The prompt is read once.
        logprobs: Report each token's log-probability, under the model and under the distribution it was sampled from.
        top_logprobs: Also report this many of the model's likeliest tokens at each position.
        raw: Do not apply the chat template to text prompts.
    """

    method: Method | None = None
    block_size: int | None = None
    rows: int | None = None
    beta: float = 1.0
    plain_drafts: bool = False
    max_new_tokens: int = 256
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    stop: str | Sequence[str] | None = ()
    seed: int | None = None
    batch_size: int = 8
    raw: bool = False
    n: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            is_count = name in _WHOLE_NUMBERS and value is not None
            object.__setattr__(self, name, whole_number(name, value) if is_count else plain(value))
        if self.seed is None:
            object.__setattr__(self, "seed", secrets.randbits(48))  # few enough bits for any reader of JSON
        if self.method is not None:
            require_choice("method", self.method, Method)
        if self.block_size is not None:
            require_range("block_size", self.block_size, 2)
        if self.rows is not None:
            require_range("rows", self.rows, 1, 256)
            require(self.method in (None, "adaptive"), f"rows applies to method adaptive, not {self.method}")
        require_range("beta", self.beta, 0, 1)
        require(self.beta == 1 or self.method == "tidar", "beta applies to method tidar only")
        require_range("max_new_tokens", self.max_new_tokens, 1)
        require_range("temperature", self.temperature, 0)
        require_range("top_k", self.top_k, 0)
        require_positive("top_p", self.top_p)
        require_range("top_p", self.top_p, 0, 1)
        require_range("min_p", self.min_p, 0, 1)
        require_positive("repetition_penalty", self.repetition_penalty)
        is_text = isinstance(self.stop, Collection | None) and all(isinstance(stop, str) for stop in self.stop_strings)
        require(is_text, "stop must be a string or a list of strings")
        require(all(self.stop_strings), "a stop string must not be empty")
        require((self.seed or 0) >= 0, "seed must be at least 0")
        require_range("batch_size", self.batch_size, 1)
        if self.n is not None:
            require_range("n", self.n, 1, 4096)
        require(isinstance(self.logprobs, bool), "logprobs must be true or false; top_logprobs takes a number")
        require_range("top_logprobs", self.top_logprobs, 0, MOST_TOP_LOGPROBS)
        object.__setattr__(self, "logprobs", self.logprobs or self.top_logprobs > 0)

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        known = [option.name for option in fields(cls)]
        for name in options:
            require(name in known, f"there is no option {name}; the options are {', '.join(known)}")
        return cls(**options)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())


@dataclass(frozen=True)
class Rule:
    """An unverified baseline: which of a block's masks a pass fills in for good, each with its likeliest token.

    Args:
        order: Which masks come first.
        tokens: A pass fills this many.
        threshold: A pass also fills every mask whose confidence is above this.
    """

    order: RuleOrder = "confidence"
    tokens: int = 1
    threshold: float = 1.0

    def __post_init__(self) -> None:
        require_choice("rule.order", self.order, RuleOrder)
        require_range("rule.tokens", self.tokens, 1)
        require_range("rule.threshold", self.threshold, 0, 1)


Drafts = Literal["masks", "masks+head", "masks+head+lookup", "head+lookup", "lookup"]


@dataclass(frozen=True)
class ComparisonConfig:
    """What to compare. An empty list turns a sweep off.

    Args:
        methods: Those to set beside ar.
        drafts: Where drafts come from. Each is run by adaptive at a fixed budget, to show what each part adds.
        repeats: How many times each case is timed.
        adversarial: Also run the methods on the built-in adversarial prompts, at temperature 1.
        sweep_prompts: How many of the first prompts the sweeps use.
        block_sizes: For anchor_lw. Any above the drafter's own is left out.
        row_budgets: For adaptive.
        betas: For tidar.
        temperatures: For adaptive, each against ar.
        batch_sizes: For adaptive, each against ar.
    """

    methods: tuple[Method, ...] = tuple(method for method in get_args(Method) if method != "ar")
    drafts: tuple[Drafts, ...] = get_args(Drafts)
    repeats: int = 1
    adversarial: bool = True
    sweep_prompts: int = 4
    block_sizes: tuple[int, ...] = (2, 4, 8, 16)
    row_budgets: tuple[int, ...] = (4, 16, 64)
    betas: tuple[float, ...] = (0.0, 0.5, 0.8, 1.0)
    temperatures: tuple[float, ...] = (0.0, 0.5, 1.0)
    batch_sizes: tuple[int, ...] = (1, 4, 16)

    def __post_init__(self) -> None:
        require_range("repeats", self.repeats, 1)
        require_range("sweep_prompts", self.sweep_prompts, 1)


# lm-eval's tasks, as the paper ran them.


class TaskSettings(NamedTuple):
    """What is left out stays as the task has it."""

    shots: int | None = None
    new_tokens: int | None = None


_GENERATION = {
    "humaneval": TaskSettings(0, 512),
    "humaneval_plus": TaskSettings(0, 512),
    "mbpp": TaskSettings(3, 512),
    "mbpp_plus": TaskSettings(3, 512),
    "gsm8k_cot": TaskSettings(8, 256),
    "minerva_math": TaskSettings(4, 512),
}
_LIKELIHOOD = {
    "mmlu": TaskSettings(5),
    "winogrande": TaskSettings(5),
    "arc_easy": TaskSettings(0),
    "arc_challenge": TaskSettings(0),
    "hellaswag": TaskSettings(0),
    "piqa": TaskSettings(0),
}
PRESETS = {"paper": _GENERATION | _LIKELIHOOD}


@dataclass(frozen=True)
class ServerConfig:
    """Where to listen, and how much to take on.

    Args:
        host: Any address but a loopback one needs api_key.
        port: With 0, any free one.
        api_key: What clients must send as their bearer token. Left out, TIDAR_API_KEY, if that is set.
        batch_size: The most answers that run together.
        max_length: The most tokens in a prompt and its answer together.
        max_queue: The most answers that wait for a place. Beyond them a request gets 429.
        max_body_mb: A larger request gets 413.
        prefix_cache_mb: Memory for the caches of earlier prompts.
    """

    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    batch_size: int = 8
    max_length: int = 2048
    max_queue: int = 256
    max_body_mb: int = 4
    prefix_cache_mb: int = 512

    def __post_init__(self) -> None:
        require(self.api_key or is_loopback(self.host), f"listening on {self.host!r} needs --api_key")
        require_range("port", self.port, 0, 65535)
        for name, least in {
            "batch_size": 1,
            "max_length": 2,
            "max_queue": 0,
            "max_body_mb": 1,
            "prefix_cache_mb": 0,
        }.items():
            require_range(name, getattr(self, name), least)


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"
