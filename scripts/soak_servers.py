"""Each engine's HTTP server: the command that starts it, and how to ask it."""

import contextlib
import http.client
import importlib.metadata
import json
import re
import secrets
import socket
import sys
import time
from typing import ClassVar, NamedTuple

from indexfuse.kernels.common.layout import PAGE_SIZE
from indexfuse.patches.common.harness.driver import Launch, Reply

HOST = "127.0.0.1"
START_SECONDS, REPLY_SECONDS = 900, 900
# SGLang reloads weights only for whoever has the key that it was started with.
ADMIN_KEY = secrets.token_hex()
HEADERS = {"Content-Type": "application/json", "Authorization": f"Bearer {ADMIN_KEY}"}


class ServerError(RuntimeError):
    pass


class Request(NamedTuple):
    prompt: list[int]
    new_tokens: int
    # Requests share cached prefixes only under one salt.
    salt: str | None = None


class Server:
    def __init__(self):
        with socket.socket() as unused:
            unused.bind((HOST, 0))
            self.port = unused.getsockname()[1]

    def command(self, launch):
        """What the console script runs. An unpacked wheel has the entry point without the script."""
        (entry,) = importlib.metadata.distribution(self.name).entry_points.select(
            group="console_scripts", name=self.name
        )
        script = f"import sys, {entry.module}; sys.exit({entry.module}.{entry.attr}())"
        driver = importlib.import_module(f"indexfuse.patches.{self.name}.harness.driver")
        arguments = {"host": HOST, "port": self.port, **self.arguments, **driver.arguments_for(launch)}
        model = arguments.pop(self.model_argument)
        flags = [word for name, value in arguments.items() for word in _flag(name, value)]
        return [sys.executable, "-c", script, "serve", model, "--indexfuse", *flags]

    def generate(self, request):
        return self.read_reply(json.loads(self.fetch(*self.ask(request))))

    def abandon(self, request, seconds):
        """Hangs up after so long. It asks for a stream, or SGLang would notice only seconds later."""
        path, body = self.ask(request)
        with self._sent(path, {**body, "stream": True}):
            time.sleep(seconds)

    @contextlib.contextmanager
    def _sent(self, path, body):
        with contextlib.closing(http.client.HTTPConnection(HOST, self.port, timeout=REPLY_SECONDS)) as link:
            method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
            link.request(method, path, data, HEADERS)
            yield link

    def fetch(self, path, body=None):
        with self._sent(path, body) as link:
            response = link.getresponse()
            text = response.read().decode()
        if response.status != http.HTTPStatus.OK:
            raise ServerError(f"{path} answered {response.status}: {text[:300]}")
        return text

    def metric(self, name, label=""):
        """The sum over all of its series, or over those with a `label` such as rows="split"."""
        series = re.findall(rf"^{name}({{.*}})? (\S+)$", self.fetch("/metrics"), re.M)
        return int(sum(float(value) for labels, value in series if label in labels))

    def wait_until_ready(self, process):
        deadline = time.monotonic() + START_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                self.fetch("/v1/models")
                return
            time.sleep(0.2)
        raise ServerError("The server did not start.")


def _flag(name, value):
    flag = "--" + name.replace("_", "-")
    if isinstance(value, bool):
        return [flag] if value else []
    if isinstance(value, list):
        return [flag, *map(str, value)]
    return [flag, value if isinstance(value, str) else json.dumps(value)]


class Vllm(Server):
    name = "vllm"
    model_argument = "model"
    arguments: ClassVar = {
        "enable_prompt_tokens_details": True,
        "disable_uvicorn_access_log": True,
        # Sized in bytes, an FP8 cache would hold the whole crowd.
        "num_gpu_blocks_override": Launch.cache_tokens // PAGE_SIZE,
    }
    # For /collective_rpc.
    variables: ClassVar = {"VLLM_SERVER_DEV_MODE": "1"}

    def __init__(self):
        super().__init__()
        self._asked = []

    def ask(self, request):
        self._asked.append(request.new_tokens)
        return "/v1/completions", {
            "prompt": request.prompt,
            "max_tokens": request.new_tokens,
            "cache_salt": request.salt,
            "temperature": 0,
            "logprobs": 1,
            "return_token_ids": True,
            # There is no tokenizer to name the logprobs' tokens.
            "return_tokens_as_token_ids": True,
        }

    def read_reply(self, answer):
        (choice,), details = answer["choices"], answer["usage"].get("prompt_tokens_details") or {}
        return Reply(choice["token_ids"], choice["logprobs"]["token_logprobs"], details.get("cached_tokens", 0))

    def verified_drafts(self):
        return self.metric("vllm:spec_decode_num_drafts_total")

    def has_aborted(self):
        return 0 < self.metric("vllm:generation_tokens_total") < sum(self._asked)

    def preemptions(self):
        return self.metric("vllm:num_preemptions_total")

    def running(self):
        return self.metric("vllm:num_requests_running") + self.metric("vllm:num_requests_waiting")

    def reload_weights(self, model):
        self.fetch("/collective_rpc", {"method": "reload_weights"})


class Sglang(Server):
    name = "sglang"
    model_argument = "model_path"
    arguments: ClassVar = {
        "log_level_http": "warning",
        "enable_metrics": True,
        "admin_api_key": ADMIN_KEY,
        # Its request would come before the first reading, and could hide a late compilation.
        "skip_server_warmup": True,
        # Otherwise SGLang keeps room for the answers, and need not preempt. So it does with ignore_eos.
        "schedule_conservativeness": 0,
    }
    variables: ClassVar = {}

    def __init__(self):
        super().__init__()
        self._verified, self._retracted = [], []

    def ask(self, request):
        return "/generate", {
            "input_ids": request.prompt,
            "sampling_params": {"temperature": 0, "max_new_tokens": request.new_tokens},
            "cache_salt": request.salt,
            "return_logprob": True,
        }

    def read_reply(self, answer):
        details = answer["meta_info"]
        self._verified.append(details.get("spec_verify_ct", 0))
        self._retracted.append(details.get("num_retractions", 0))
        logprobs = [logprob for logprob, *_ in details["output_token_logprobs"]]
        return Reply(answer["output_ids"], logprobs, details["cached_tokens"])

    def verified_drafts(self):
        return sum(self._verified)

    def has_aborted(self):
        return self.metric("sglang:num_aborted_requests_total") > 0

    def preemptions(self):
        return sum(self._retracted)

    def running(self):
        return self.metric("sglang:num_running_reqs") + self.metric("sglang:num_queue_reqs")

    def reload_weights(self, model):
        self.fetch("/update_weights_from_disk", {"model_path": str(model)})


SERVERS = {server.name: server for server in (Vllm, Sglang)}
