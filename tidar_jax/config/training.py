"""The settings of `train.py`. A field that may be left out takes its value from the recipe."""

import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from tidar_jax.config.errors import require, require_choice, require_positive, require_range
from tidar_jax.config.folders import local_path
from tidar_jax.config.mesh import ClusterConfig, MeshConfig
from tidar_jax.config.model import BlockAttention, CleanAttention, DrafterConfig, ModelConfig, ProjectionName

# Settings that leave the batches as they are, and so may change when a run resumes.
FREE_TO_CHANGE = ("prepared", "responses", "response_batch_size")
# What preparing puts in a run's folder, perhaps before the run begins.
PREPARED, RESPONSES = "prepared", "responses.jsonl"
KEPT_IN_RUN = (PREPARED, RESPONSES, f"{RESPONSES}.lock")

MAIN_FIELDS = (
    *("text", "input_ids", "prompt", "completion", "instruction", "output"),
    *("messages", "conversations", "conversation", "turns"),
)
LOSS_MASKS = ("loss_mask", "completion_mask", "assistant_masks")
OPTIONAL_FIELDS = (
    *("labels", "attention_mask", *LOSS_MASKS),
    *("input", "history", "system", "system_prompt", "tools", "functions", "chat_template_kwargs"),
)


@dataclass(frozen=True)
class Source:
    """One part of a mixture.

    Args:
        files: Paths or globs.
        weight: Its share of the sequences, relative to the others' weights.
        fields: As data.fields, which applies where this is left out.
    """

    files: tuple[str, ...]
    weight: float = 1.0
    fields: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class DataConfig:
    """What to train on.

    Args:
        files: Paths or globs of text, JSON Lines, JSON arrays (each also gzipped), Parquet or ArrayRecord.
        mixture: In place of files, several sets of them, each with a weight.
        fields: Read only these columns, under these names, such as {text: content} or {prompt: question}.
        rows_per_file: Use at most this many rows of each file, drawn by the seed.
        arithmetic_problems: Add this many of the built-in word problems.
        sequence_length: Documents are packed into sequences of this many tokens, and cut if longer.
        skip_long_rows: Leave out a row whose prompt alone fills a sequence, which is otherwise an error.
        response_tokens: The longest response that the base model writes to a prompt.
        sampled_share: Share of responses written at temperature 0.8, and not greedily.
        multi_turn_share: Share of prompts asked after earlier exchanges, as many as fit a sequence.
        follow_up_share: Share of prompts that are followed by a second one about the response, such as for a summary.
        response_batch_size: How many responses are written at a time.
        responses: The file that keeps responses for reuse. Left out: responses.jsonl in the run's folder.
        prepared: The folder that keeps tokenised data for reuse. Left out: prepared in the run's folder.
    """

    files: tuple[str, ...] = ()
    mixture: tuple[Source, ...] = ()
    fields: dict[str, str] = field(default_factory=dict)
    rows_per_file: int | None = None
    arithmetic_problems: int = 0
    sequence_length: int = 512
    skip_long_rows: bool = False
    response_tokens: int = 128
    sampled_share: float = 0.0
    multi_turn_share: float = 0.0
    response_batch_size: int = 32
    responses: str | None = None
    prepared: str | None = None
    follow_up_share: float = 0.0

    def __post_init__(self) -> None:
        if self.rows_per_file is not None:
            require_range("data.rows_per_file", self.rows_per_file, 1)
        require_range("data.arithmetic_problems", self.arithmetic_problems, 0)
        require_range("data.sequence_length", self.sequence_length, 4)
        require_range("data.response_tokens", self.response_tokens, 2)
        require_range("data.sampled_share", self.sampled_share, 0, 1)
        require_range("data.multi_turn_share", self.multi_turn_share, 0, 0.5)
        require_range("data.follow_up_share", self.follow_up_share, 0, 1)
        require_range("data.response_batch_size", self.response_batch_size, 1)
        is_alone = not (self.mixture and (self.files or self.arithmetic_problems))
        require(is_alone, "data.mixture takes the place of data.files and data.arithmetic_problems")
        known = MAIN_FIELDS + OPTIONAL_FIELDS
        for source in self.sources:
            require(source.files or not self.mixture, "each part of data.mixture needs files")
            require_positive("a weight in data.mixture", source.weight)
            for name in source.fields:
                require(name in known, f"the keys of data.fields are {', '.join(known)}, not {name!r}")
            for path in (*source.files, self.responses or "", self.prepared or ""):
                require("://" not in path, f"data must be on a local or mounted file system, and {path} is not")

    @property
    def sources(self) -> list[Source]:
        parts = self.mixture or (Source(self.files),)
        return [Source(part.files, part.weight, part.fields or self.fields) for part in parts]

    def require_sources(self) -> None:
        require(self.files or self.mixture or self.arithmetic_problems, "data needs files or arithmetic_problems")


RecipeName = Literal["adapter", "full"]
TrainingDType = Literal["float32", "bfloat16", "int16"]  # float16 would need loss scaling
TrainingAttention = Literal["auto", "xla", "mosaic"]
Masking = Literal["full", "random", "none"]
OptimizerName = Literal["adam", "muon"]

_OFF, _ON = ("", "false", "no", "off", "none", "null", "0"), ("true", "yes", "on", "1")
_WANDB_PROJECT = re.compile(r"(?:([^/\\#?%:]+)/)?([^/\\#?%:]{1,128})")  # what its client accepts, after any team
_PAPER_DRAFTER = DrafterConfig(block_attention="bidirectional", drop_first=0.0, lora_rank=0, head_width=0)


def _filled(choices: Any, defaults: Any) -> Any:
    """`defaults`, with each field that `choices` does not leave out."""
    return replace(defaults, **{name: value for name, value in asdict(choices).items() if value is not None})


def _wandb_project(value: str | bool | None) -> str | None:
    """A word for on or off is never taken as a project's name."""
    if (word := str(value).lower()) in _OFF + _ON:
        return "tidar-jax" if word in _ON else None
    require(_WANDB_PROJECT.fullmatch(word), f"wandb must be PROJECT or TEAM/PROJECT, without \\#?%:, not {value!r}")
    return str(value)


@dataclass(frozen=True)
class DrafterChoices:
    """What turns the language model into a TiDAR model. What is left out follows init_from, or else the recipe.

    Args:
        block_size: K, the number of masks in a block.
        block_attention: Whether a mask sees its whole block, as in the paper, or only the masks before it.
        drop_first: Share of training blocks without their first mask, the shape that anchor_lw decodes.
        lora_rank: Rank of the LoRA on mask rows; 0 for none.
        lora_scale: Multiplier on the LoRA's output.
        lora_targets: The projections that get a LoRA.
        head_width: Width of the draft head, which conditions each draft on the tokens before it; 0 for none.
        clean_attention: With block, a clean row sees to the end of its block: the Block Diffusion baseline.
        head_vocab: How many of the first tokens the head can draft with no mask: a multiple of 16, or 0 for none.
    """

    block_size: int | None = None
    block_attention: BlockAttention | None = None
    drop_first: float | None = None
    lora_rank: int | None = None
    lora_scale: float | None = None
    lora_targets: tuple[ProjectionName, ...] | None = None
    head_width: int | None = None
    clean_attention: CleanAttention | None = None
    head_vocab: int | None = None

    def over(self, defaults: DrafterConfig) -> DrafterConfig:
        return _filled(self, defaults)


@dataclass(frozen=True)
class ObjectiveConfig:
    """The loss.

    Args:
        alpha: For full, the causal term's weight: loss = (alpha * causal + diffusion) / (1 + alpha).
        masking: For full, how much of a block is masked. The baselines are random, and none for a causal model.
        mask_rows: For adapter, the mask rows sampled for each sequence. Left out: half as many as it has tokens.
        slot_decay: For adapter, how much each mask of a block counts, relative to the one before it.
        teacher_temperature: For adapter, below 1 sharpens the base model's distribution, which suits greedy use.
    """

    alpha: float = 1.0
    masking: Masking = "full"
    mask_rows: int | None = None
    slot_decay: float = 0.7
    teacher_temperature: float = 0.5

    def __post_init__(self) -> None:
        require_range("objective.alpha", self.alpha, 0)
        require_choice("objective.masking", self.masking, Masking)
        require_range("objective.slot_decay", self.slot_decay, 0.01, 1)
        require_positive("objective.teacher_temperature", self.teacher_temperature)

    def sampled_rows(self, sequence_length: int) -> int:
        return sequence_length // 2 if self.mask_rows is None else self.mask_rows


@dataclass(frozen=True)
class OptimizerConfig:
    """A linear warm-up, then a cosine.

    Args:
        name: Left out: adam for full, muon for adapter.
        learning_rate: The peak. Left out: 1e-5 for full, 2e-3 for adapter.
        final_share: The last learning rate, as a share of the peak. Left out: 0.3 for full, 0.02 for adapter.
        warmup_share: Share of the steps spent warming up.
        weight_decay: Decoupled, as in AdamW, on every weight but norm scales and biases. The same for adam and muon.
        clip_norm: The largest global gradient norm.
    """

    name: OptimizerName | None = None
    learning_rate: float | None = None
    final_share: float | None = None
    warmup_share: float = 0.01
    weight_decay: float = 0.0
    clip_norm: float = 1.0

    def __post_init__(self) -> None:
        if self.name is not None:
            require_choice("optimizer.name", self.name, OptimizerName)
        if self.learning_rate is not None:
            require_positive("optimizer.learning_rate", self.learning_rate)
        require_range("optimizer.final_share", self.final_share or 0, 0, 1)
        require_range("optimizer.warmup_share", self.warmup_share, 0, 0.5)
        require_range("optimizer.weight_decay", self.weight_decay, 0)
        require_positive("optimizer.clip_norm", self.clip_norm)

    def for_recipe(self, recipe: RecipeName) -> "OptimizerConfig":
        paper = OptimizerConfig("adam", learning_rate=1e-5, final_share=0.3)
        return _filled(
            self, paper if recipe == "full" else OptimizerConfig("muon", learning_rate=2e-3, final_share=0.02)
        )


@dataclass(frozen=True)
class EvaluationConfig:
    """Checks on documents that are never trained on.

    Args:
        held_out: How many documents to set aside.
        every: Steps between evaluations. The last step always has one.
        prompts: How many of the held-out prompts the real decoder answers, for T/NFE.
        new_tokens: How far it answers each.
        compare: End by decoding those prompts with and without drafts, and print both speeds.
    """

    held_out: int = 8
    every: int = 500
    prompts: int = 4
    new_tokens: int = 64
    compare: bool = False

    def __post_init__(self) -> None:
        require_range("evaluation.held_out", self.held_out, 0)
        require_range("evaluation.every", self.every, 1)
        require_range("evaluation.prompts", self.prompts, 0)
        require_range("evaluation.new_tokens", self.new_tokens, 1)
        require(not self.compare or (self.prompts and self.held_out), "evaluation.compare needs held-out prompts")


@dataclass(frozen=True)
class TrainConfig:
    """Turn a language model into a TiDAR model.

    Args:
        output_dir: The run's folder. Running the same config again resumes it.
        model: A Hugging Face folder or id.
        init_from: Start from the weights in a run's folder, one of its checkpoints/STEP, a drafter file or an export.
        head_from: Start a new drafter's head from that of this model, which must have the same tokenizer.
        architecture: Start from random weights of this shape, with only the tokenizer taken from model.
        recipe: adapter trains a drafter on the frozen model; full trains every weight, as the paper does.
        template_args: Passed to the chat template, and recorded for decoding.
        steps: Optimiser steps. The learning rate's schedule stretches over them.
        batch_size: Sequences in a step, over all devices.
        micro_batch_size: Sequences that a device works on at a time, to save memory. The gradient is the same.
        seed: For new weights, the order of the data, and the blocks.
        dtype: Of matmuls. Weights are trained in float32. Left out: bfloat16 where a card has it, int16 on an x86 CPU.
        attention: The attention kernel.
        remat: Recompute each layer in the backward pass, to save memory.
        log_every: Steps between lines of metrics.jsonl.
        tensorboard: Also log to the folder tensorboard in the run's folder.
        wandb: Also log to this Weights & Biases PROJECT or TEAM/PROJECT. With true, the project is tidar-jax.
        save_every: Steps between checkpoints. The last step always has one.
        keep_checkpoints: How many of the newest checkpoints stay.
        keep_every: Checkpoints at multiples of this step stay too.
        dry_run: Print parameters, tokens, memory and time, and do not train.
    """

    output_dir: str = "runs/default"
    model: str = ""
    init_from: str | None = None
    architecture: ModelConfig | None = None
    recipe: RecipeName = "adapter"
    drafter: DrafterChoices = DrafterChoices()
    data: DataConfig = DataConfig()
    template_args: dict[str, Any] = field(default_factory=dict)
    objective: ObjectiveConfig = ObjectiveConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    mesh: MeshConfig = MeshConfig()
    cluster: ClusterConfig = ClusterConfig()
    steps: int = 1000
    batch_size: int = 1
    micro_batch_size: int | None = None
    seed: int = 0
    dtype: TrainingDType | None = None
    attention: TrainingAttention = "auto"
    remat: bool = False
    log_every: int = 10
    tensorboard: bool = False
    wandb: str | bool | None = None
    save_every: int = 500
    keep_checkpoints: int = 3
    keep_every: int | None = None
    dry_run: bool = False
    head_from: str | None = None

    def __post_init__(self) -> None:
        require(self.model or self.init_from, "model is required: a Hugging Face folder or id")
        require(not (self.head_from and self.init_from), "give head_from or init_from, not both")
        require(self.output_dir, "output_dir must not be empty")
        for path in (self.output_dir, self.model, self.init_from or "", self.head_from or ""):
            local_path(path)
        object.__setattr__(self, "wandb", _wandb_project(self.wandb))
        require_choice("recipe", self.recipe, RecipeName)
        require_choice("attention", self.attention, TrainingAttention)
        self.data.require_sources()
        require(self.trains_base or not self.architecture, "random weights (architecture) need the recipe full")
        require(self.trains_base or self.objective.masking == "full", "objective.masking needs the recipe full")
        require_choice("dtype", self.dtype or "float32", TrainingDType)
        require_range("seed", self.seed, 0, 2**31 - 1)
        for name in ("steps", "batch_size", "log_every", "save_every", "keep_checkpoints"):
            require_range(name, getattr(self, name), 1)
        if self.micro_batch_size is not None:
            require_range("micro_batch_size", self.micro_batch_size, 1)
        if self.keep_every is not None:
            is_saved = self.keep_every > 0 and self.keep_every % self.save_every == 0
            require(is_saved, f"keep_every must be a multiple of save_every ({self.save_every})")
        require(self.cluster == ClusterConfig() or not self.evaluation.compare, "evaluation.compare needs one process")
        size = self.drafter.over(self.default_drafter).block_size
        require_range("data.sequence_length", self.data.sequence_length, 2 * size)
        require_range("objective.mask_rows", self.mask_rows, size)

    @property
    def trains_base(self) -> bool:
        return self.recipe == "full"

    @property
    def folder(self) -> Path:
        return local_path(self.output_dir)

    @property
    def prepared_folder(self) -> Path:
        return local_path(self.data.prepared or self.folder / PREPARED)

    @property
    def responses_file(self) -> Path:
        return local_path(self.data.responses or self.folder / RESPONSES)

    @property
    def default_drafter(self) -> DrafterConfig:
        return _PAPER_DRAFTER if self.trains_base else DrafterConfig()

    @property
    def mask_rows(self) -> int:
        length = self.data.sequence_length
        return length if self.trains_base else self.objective.sampled_rows(length)
