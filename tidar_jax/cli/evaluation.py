"""The commands that measure a model: `compare`, `eval` and `profile`."""

import dataclasses
import importlib.util
import sys
from collections.abc import Sequence

from tidar_jax.cli.console import (
    PROMPTS_HELP,
    add_generation_flags,
    describe_setting,
    generation_options,
    load_model,
    model_parser,
    printable,
    tracked,
    waiting,
)
from tidar_jax.config.decoding import PRESETS, ComparisonConfig, GenerationConfig, Rule, TaskSettings
from tidar_jax.config.errors import require, require_range
from tidar_jax.config.folders import Output, local_path
from tidar_jax.config.parsing import Parser
from tidar_jax.text.files import read_rows, write_json
from tidar_jax.text.prompts import prompt_of

_VARIED = frozenset({"method", "rows", "beta", "batch_size", "n", "top_logprobs"})


def compare_command(arguments: Sequence[str], prog: str | None) -> None:
    flags = _compare_parser(prog).parse_args(list(arguments))
    generation = GenerationConfig(**generation_options(flags))
    config = ComparisonConfig(**{field.name: flags[field.name] for field in dataclasses.fields(ComparisonConfig)})
    require_range("limit", flags.limit, 1)
    prompts = [prompt_of(row) for row in read_rows(local_path(flags.prompts))][: flags.limit]
    output = Output("compare", flags.output_dir, ["report.json", "report.md", "methods.png", "sweeps.png"])

    from tidar_jax.evaluation import report
    from tidar_jax.evaluation.comparison import compare, expected_seconds

    model = load_model(flags)
    encoded = [model.encode(prompt, raw=generation.raw) for prompt in prompts]
    with waiting("Timing a first answer"):
        minutes = expected_seconds(model, encoded, generation, config) / 60
    print(f"This will take about {max(round(minutes), 1)} min.", file=sys.stderr)
    groups = compare(model, encoded, generation, config, tracked)
    setting = describe_setting(flags, model)
    text = f"# Decoding methods on {setting}\n\n{report.tables(groups)}\n"
    print(printable(text))
    with output.staged() as folder:
        write_json(folder / "report.json", {"setting": setting, "flags": flags.as_dict(), "groups": groups})
        (folder / "report.md").write_text(text, encoding="utf-8")
        report.plot_methods(groups, folder / "methods.png")
        report.plot_sweeps(groups, folder / "sweeps.png")
    print(printable(f"The report and its plots are in {output.folder}."))


def _compare_parser(prog: str | None) -> Parser:
    parser = model_parser(prog, "Measure every decoding method on your prompts. --block_size is for the fixed layouts.")
    add = parser.add_argument
    add("--prompts", required=True, help=PROMPTS_HELP)
    add("--output_dir", required=True, help="For report.json, report.md and the plots.")
    add("--limit", type=int, default=16, help="Use only this many of the first prompts.")
    add("--raw", action="store_true", help="Do not apply the chat template.")
    parser.add_class_arguments(ComparisonConfig)
    add_generation_flags(parser, skip=_VARIED)
    parser.set_defaults(max_new_tokens=64, seed=0)  # so that a report can be repeated
    return parser


_SET_BY_TASKS = frozenset({"max_new_tokens", "temperature", "n", "top_logprobs"})
_RESULTS = "results.json"


def eval_command(arguments: Sequence[str], prog: str | None) -> None:
    flags = _eval_parser(prog).parse_args(list(arguments))
    options, preset = generation_options(flags), PRESETS.get(flags.preset, {})
    rule = flags.rule and Rule(**flags.rule)
    require(flags.tasks or preset, "give --tasks or --preset")
    if flags.limit is not None:
        require_range("limit", flags.limit, 1)
    wanted = {name: preset.get(name, TaskSettings()) for name in flags.tasks or preset}
    if flags.num_fewshot is not None:
        require_range("num_fewshot", flags.num_fewshot, 0)
        wanted = {name: settings._replace(shots=flags.num_fewshot) for name, settings in wanted.items()}
    require(importlib.util.find_spec("lm_eval"), "tidar eval needs the extra eval: pip install 'tidar-jax[eval]'")
    output = None if flags.output_dir is None else Output("eval", flags.output_dir, [_RESULTS])

    from lm_eval.utils import handle_non_serializable

    from tidar_jax.evaluation.harness import TidarLM, evaluate, load_tasks, scores_table

    tasks = load_tasks(wanted, flags.include_path, flags.confirm_run_unsafe_code)
    passed_on = {name: flags[name] for name in ("limit", "apply_chat_template", "confirm_run_unsafe_code")}
    report = evaluate(TidarLM(load_model(flags), rule=rule, **options), tasks, **passed_on)
    print(printable(scores_table(report)))
    if output:
        report["config"]["model_args"] = flags.as_dict()
        with output.staged() as folder:
            write_json(folder / _RESULTS, report, default=handle_non_serializable)


def _eval_parser(prog: str | None) -> Parser:
    parser = model_parser(prog, "Score a model on lm-eval's tasks, with T/NFE beside each score.")
    add = parser.add_argument
    add("--tasks", nargs="+", help="Names of tasks or groups, or their YAML files.")
    add("--preset", choices=list(PRESETS), help="The paper's shots and lengths, and without --tasks, all its tasks.")
    add("--include_path", help="A folder of further tasks.")
    add("--num_fewshot", type=int, help="Left out, the preset's or the task's own.")
    add("--limit", type=int, help="Use only this many documents of each task.")
    add("--apply_chat_template", action="store_true", help="Put each request to the model as a conversation.")
    add("--confirm_run_unsafe_code", action="store_true", help="Let tasks run the code that the model writes.")
    add("--output_dir", help="Write results.json there, with every answer.")
    add("--rule", type=Rule | None, help="Decode with an unverified baseline, such as '{threshold: 0.9}'.")
    add_generation_flags(parser, skip=_SET_BY_TASKS)
    parser.set_defaults(seed=0)
    return parser


_CONTEXTS = (128, 1024, 4000)


def profile_command(arguments: Sequence[str], prog: str | None) -> None:
    parser = model_parser(prog, "Time a forward pass against its rows, to see how many are cheap on this device.")
    add = parser.add_argument
    add("--rows", type=int, nargs="+", default=[2**power for power in range(9)], help="The sizes of pass to time.")
    add("--contexts", type=int, nargs="+", help=f"Tokens in the cache. Left out, those of {_CONTEXTS} that fit.")
    add("--batch_size", type=int, default=1, help="Each request of the batch has that many rows.")
    add("--repeats", type=int, default=7, help="The median of this many passes is given.")
    add("--output_dir", help="Write profile.json and profile.png there.")
    flags = parser.parse_args(list(arguments))
    for rows in flags.rows:
        require_range("rows", rows, 1, 4096)
    for name in ("batch_size", "repeats"):
        require_range(name, flags[name], 1)
    output = flags.output_dir and Output("profile", flags.output_dir, ["profile.json", "profile.png"])

    from tidar_jax.evaluation import latency

    model = load_model(flags)
    contexts = flags.contexts or [size for size in _CONTEXTS if size < model.transformer.config.context] or [0]
    with waiting("Compiling and timing each size of pass"):
        latencies = latency.measure(model, flags.rows, contexts, flags.batch_size, flags.repeats)
    title = f"{describe_setting(flags, model)}, batch {flags.batch_size}"
    print(f"{title}\n{latency.latency_table(latencies)}")
    if output:
        with output.staged() as folder:
            write_json(folder / "profile.json", {"setting": title, "milliseconds": latencies})
            latency.plot(latencies, title, folder / "profile.png")
        print(printable(f"\nWrote profile.json and profile.png in {output.folder}."))
