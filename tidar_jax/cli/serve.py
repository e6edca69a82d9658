"""`tidar serve`."""

import dataclasses
import importlib.util
import os
import socket
import sys
from collections.abc import Sequence
from typing import get_args

from tidar_jax.cli.console import load_model, model_parser, printable
from tidar_jax.config.decoding import GenerationConfig, Method, ServerConfig
from tidar_jax.config.errors import require

_BUNDLED = "HuggingFaceTB/SmolLM2-135M-Instruct"


def serve_command(arguments: Sequence[str], prog: str | None) -> None:
    parser = model_parser(prog, "Serve a model by OpenAI's protocol.")
    add = parser.add_argument
    add("--name", help="What requests call the model. Left out, --model as it is given.")
    add("--method", choices=get_args(Method), help="The decoding method. Left out: adaptive.")
    add("--rows", type=int, help="A fixed row budget for adaptive, for each answer.")
    parser.add_class_arguments(ServerConfig)
    flags = parser.parse_args(list(arguments))
    require(flags.api_key != "", "the API key is empty")
    flags.api_key = flags.api_key or os.getenv("TIDAR_API_KEY") or None
    config = ServerConfig(**{field.name: flags[field.name] for field in dataclasses.fields(ServerConfig)})
    GenerationConfig(method=flags.method, rows=flags.rows)
    is_installed = all(map(importlib.util.find_spec, ("fastapi", "uvicorn", "prometheus_client")))
    require(is_installed, "tidar serve needs the extra serve: pip install 'tidar-jax[serve]'")

    from tidar_jax.serving.app import Server

    is_ipv6, name = ":" in config.host, flags.name or flags.model or _BUNDLED
    # First, so that a port in use is refused before the model is loaded.
    with socket.create_server(
        (config.host, config.port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET
    ) as port:
        port.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        print("Loading the model and compiling. The result is kept, so the next start is sooner.", file=sys.stderr)
        server = Server(load_model(flags), name, config, method=flags.method, rows=flags.rows)
        address = f"[{config.host}]" if is_ipv6 else config.host
        print(printable(f"Serving {name} at http://{address}:{port.getsockname()[1]}/v1"), flush=True)
        server.run(port)
