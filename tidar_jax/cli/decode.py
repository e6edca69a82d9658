"""`decode.py` and `tidar decode`."""

import contextlib
import dataclasses
import itertools
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jsonargparse import Namespace

from tidar_jax.cli.console import (
    PROMPTS_HELP,
    add_generation_flags,
    generation_options,
    load_model,
    model_parser,
    printable,
    waiting,
)
from tidar_jax.config.errors import InputError, require
from tidar_jax.config.parsing import Parser
from tidar_jax.text.files import read_rows
from tidar_jax.text.prompts import Prompt, prompt_of

if TYPE_CHECKING:
    from tidar_jax.api import Model
    from tidar_jax.decoding.requests import Result, Update

_WAITING = "Reading the prompt"
_COMPILING = "Compiling for this machine. The result is kept, so the next run starts sooner.\n"


def decode_command(arguments: Sequence[str], prog: str | None) -> None:
    flags = _parser(prog).parse_args(list(arguments))
    options = generation_options(flags)
    require(flags.prompt is None or flags.prompts is None, "give --prompt or --prompts, not both")
    require(flags.prompt != "", "the prompt is empty")
    require(flags.system is None or not flags.raw, "--system needs the chat template, which --raw turns off")
    prompts: list[Prompt] = [] if flags.prompt is None else [flags.prompt]
    if flags.prompts is not None:
        prompts = [prompt_of(row) for row in read_rows(Path(flags.prompts))]
    require(prompts or not flags.json, "--json needs --prompt or --prompts")

    require(flags.json or not (flags.logprobs or flags.top_logprobs), "--logprobs and --top_logprobs need --json")
    require(prompts or flags.n is None, "--n needs --prompt or --prompts")

    options |= {"one_off": bool(prompts), "system": flags.system}
    with _saying_if_it_compiles():
        _decode(load_model(flags), flags, prompts, options)


@contextlib.contextmanager
def _saying_if_it_compiles() -> Iterator[None]:
    import jax.monitoring

    notices = iter([_COMPILING])

    def listen(event: str, **_: Any) -> None:
        if event == "/jax/compilation_cache/cache_misses":
            sys.stderr.writelines(notices)

    jax.monitoring.register_event_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_listener(listen)


def _decode(model: "Model", flags: Namespace, prompts: list[Prompt], options: dict[str, Any]) -> None:
    if model.transformer.drafter is None and flags.method is None and not flags.plain_drafts:
        print(
            "This model has no trained drafter, so it drafts by lookup. Training one is faster still.", file=sys.stderr
        )
    left_out = {"text_per_pass", "cached_tokens"}
    if not (flags.logprobs or flags.top_logprobs):
        left_out |= {"logprobs", "sampled_logprobs", "top_logprobs"}
    if flags.json:
        for result in _in_order(model, prompts, options):
            fields = {name: value for name, value in dataclasses.asdict(result).items() if name not in left_out}
            print(json.dumps(fields), flush=True)
    elif flags.prompts is not None or flags.n:
        for number, result in enumerate(_in_order(model, prompts, options), 1):
            print(f"[{number}] {printable(result.text)}\n", flush=True)
            if result.seed is not None:
                print(f"[seed {result.seed}]", file=sys.stderr)
    elif prompts:
        _show(partial(model.updates, prompts, **options))
    else:
        _chat(model, options)


def _parser(prog: str | None) -> Parser:
    parser = model_parser(prog, "Generate text. With neither --prompt nor --prompts, chat.")
    add = parser.add_argument
    add("--prompt", help="One text.")
    add("--prompts", help=PROMPTS_HELP)
    add("--system", help="A system prompt, for every conversation that has none of its own.")
    add("--json", action="store_true", help="Print one JSON line a prompt, in input order.")
    add("--stop", action="extend", nargs="+", help="Strings that end the output and are left out of it.")
    add("--raw", action="store_true", help="Do not apply the chat template.")
    add("--logprobs", action="store_true", help="With --json, give each token's log-probability.")
    add_generation_flags(parser)
    return parser


def _in_order(model: "Model", prompts: Sequence[Prompt], options: dict[str, Any]) -> Iterator["Result"]:
    """Each result as soon as those before it are out."""
    from tidar_jax.decoding.engine import LONGEST_RUN

    ended, due = {}, 0
    for update in _once_begun(partial(model.updates, prompts, passes=LONGEST_RUN, **options)):
        if update.result:
            ended[update.index] = update.result
        while due in ended:
            yield ended.pop(due)
            due += 1


def _once_begun(begin: Callable[[], Iterator["Update"]]) -> Iterator["Update"]:
    with waiting(_WAITING):
        updates = begin()
        return itertools.chain([next(updates)], updates)


def _show(begin: Callable[[], Iterator["Update"]]) -> None:
    for update in _once_begun(begin):
        print(printable(update.text), end="", flush=True)
    assert update.result
    print(flush=True)
    print(f"[{update.result.caption('--')}]", file=sys.stderr)


def _chat(model: "Model", options: dict[str, Any]) -> None:
    """With no chat template, each line is a prompt of its own."""
    remembers = options["system"] is not None or (model.tokenizer.has_template and not options["raw"])
    chat = model.chat(**options)
    for text in _typed_lines():
        if text == "/clear":
            chat = model.chat(**options)
            continue
        try:
            _show(partial(chat.updates, text) if remembers else partial(model.updates, [text], **options))
        except KeyboardInterrupt:
            print("\n[stopped, and left out of the conversation]", file=sys.stderr)
        except InputError as error:
            if not sys.stdin.isatty():
                raise
            print(f"error: {printable(str(error))}", file=sys.stderr)


def _typed_lines() -> Iterator[str]:
    is_live = sys.stdin.isatty() and sys.stdout.isatty()
    if sys.stdin.isatty():
        print("Type a message. Ctrl-C stops an answer, /clear starts afresh, and Ctrl-D ends.", file=sys.stderr)
    if is_live:
        with contextlib.suppress(ImportError):  # gives `input` editing and history, except on Windows
            import readline  # noqa: F401
    while True:
        try:
            text = input("\n> " if is_live else "").strip()
        except KeyboardInterrupt:
            if not is_live:
                raise
            continue
        except EOFError:
            print(end="\n" * is_live)
            return
        if text:
            yield text
