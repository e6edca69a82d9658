"""The host's part of decoding: fill the batch, let the device run, and turn what comes back into text."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from tidar_jax.config.decoding import GenerationConfig
from tidar_jax.config.errors import require
from tidar_jax.decoding.decoder import Decoder
from tidar_jax.decoding.prefill import Request, admit, state_for
from tidar_jax.decoding.pricing import Prices
from tidar_jax.decoding.reader import PromptReader
from tidar_jax.decoding.result import Result, Update
from tidar_jax.decoding.state import PassLog, Status
from tidar_jax.decoding.step import advance
from tidar_jax.decoding.warm_up import warm_up, warm_up_passes
from tidar_jax.text.tokenizer import Tokenizer
from tidar_jax.text.transcript import Transcript

# Passes between visits to the host, which is when text appears and Ctrl-C is felt. A visit takes a millisecond or two.
LONGEST_RUN = 64
STREAMING_RUN = 4


@dataclass
class _Job:
    index: int
    request: Request
    transcript: Transcript
    prefill_seconds: float
    decode_seconds: float = 0.0


def decode(
    reader: PromptReader,
    decoder: Decoder,
    prices: Prices | None,
    tokenizer: Tokenizer,
    requests: Sequence[Request],
    config: GenerationConfig,
    passes: int,
) -> Iterator[Update]:
    """Decode `config.batch_size` requests at a time. One that ends gives its row to the next.

    A `reader` from an earlier call brings the cache of that call's last prompt and answer.
    """
    if not requests:
        return
    params, batch = reader.params, min(config.batch_size, len(requests))
    state = state_for(decoder, config, requests, batch)
    state = warm_up(params, state, reader, max(len(request.prompt) for request in requests))
    rows = decoder.budgets[-1]

    waiting, jobs = deque(enumerate(requests)), dict[int, _Job]()
    while waiting or jobs:
        admitted = [row for row in range(batch) if row not in jobs][: len(waiting)]
        for row in admitted:
            (index, request), started = waiting.popleft(), time.perf_counter()
            state = jax.block_until_ready(admit(state, row, request, reader))
            jobs[row] = _Job(index, request, Transcript(tokenizer, config.stop_strings), time.perf_counter() - started)

        # The host looks after every pass until a first token is out, and whenever text can end a request.
        looks = config.stop_strings or not all(job.transcript.token_ids for job in jobs.values())
        state = warm_up_passes(params, state.with_price(prices.drafting) if prices else state, rows)
        started = time.perf_counter()
        state, done, wanted = advance(params, state, 1 if looks else passes, rows, decoder.compiled_with(rows))
        done, seconds = int(done), time.perf_counter() - started
        if prices and decoder.model.execution.on_cpu_kernels:
            prices.correct(rows, done, seconds)
        rows = int(wanted)

        tokens, lengths, statuses = jax.device_get((state.history.tokens, state.cache.length, state.history.status))
        for row, job in list(jobs.items()):
            if row in admitted:
                job.prefill_seconds += seconds
            else:
                job.decode_seconds += seconds
            transcript, known, result = job.transcript, len(job.transcript.token_ids), None
            transcript.extend(tokens[row, len(job.request.prompt) + known : lengths[row]].tolist())
            if transcript.stopped or statuses[row] != Status.RUNNING:
                result = _finish(job, Status(statuses[row]), jax.device_get(state.log), row, config)
                statuses = np.where(np.arange(batch) == row, Status.IDLE, statuses)
                state = state.with_status(statuses)
                del jobs[row]
                if batch == 1:
                    reader.keep(state.cache, tokens[0, : lengths[0]].tolist())
                    state = state.replace(cache=None)
            if new := transcript.token_ids[known:]:
                yield Update(job.index, transcript.release(), new, result)


def _finish(job: _Job, status: Status, log: PassLog, row: int, config: GenerationConfig) -> Result:
    transcript = job.transcript
    require(
        status != Status.NOT_FINITE or transcript.stopped,
        "the model's logits are not finite: its weights are damaged, or overflow this dtype (try float32)",
    )
    transcript.close()
    count = len(transcript.token_ids)
    # A stop string can cut the last pass short.
    totals = np.minimum(np.cumsum(log.tokens[row, : log.forwards[row]]), count)
    return Result(
        text=transcript.text,
        token_ids=transcript.token_ids,
        prompt_token_ids=job.request.prompt,
        finish_reason=job.request.finish_reason(transcript.stopped or status == Status.SAW_EOS, config),
        forwards=len(totals),
        tokens_per_pass=np.diff(totals, prepend=0).tolist(),
        rows_per_pass=log.rows[row, : len(totals)].tolist(),
        text_per_pass=transcript.pieces(totals.tolist()),
        prefill_seconds=job.prefill_seconds,
        decode_seconds=job.decode_seconds,
    )
