"""The page's comparison of a rollout with a trainer, run as it stands."""

import base64
import http.server
import importlib.util
import json
import os
import re
import runpy
import shlex
import sys
import threading

import pytest
import torch
from transformers import AutoModel

from indexfuse.patches.common.harness import driver as harness
from indexfuse.tools.models import small as models
from indexfuse.tools.processes import process_group
from scripts.soak_servers import HOST, Sglang
from tests.support import ROOT, counting

PAGE = (ROOT / "docs" / "training.md").read_text(encoding="utf-8")
TOP_K = 16
TINY = {
    **{"hidden_size": 256, "q_lora_rank": 128, "index_topk": TOP_K, "index_n_heads": 4},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 128},
}


@pytest.fixture
def shares(tmp_path, monkeypatch, capsys):
    def run_example(model, port):
        (example,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
        (tmp_path / "compare.py").write_text(example)
        monkeypatch.setattr(sys, "argv", ["compare.py", str(model), f"http://{HOST}:{port}"])
        monkeypatch.setenv("no_proxy", HOST)
        with counting() as counted:
            runpy.run_path(tmp_path / "compare.py")
        printed = re.findall(r"layer \d+: ([\d.]+)%", capsys.readouterr().out)
        assert counted.select_launches >= len(printed) == 3
        return [float(share) for share in printed]

    return run_example


@pytest.mark.slow
def test_the_example_tells_the_models_own_picks_from_others(tmp_path, shares):
    """transformers makes the rollout here, and its last layer's picks are then spoilt."""
    models.write_model(tmp_path, models.small_config(models.find_config("glm-5")) | TINY, "sglang")
    rollout, picks = AutoModel.from_pretrained(tmp_path, dtype=torch.bfloat16), []
    for layer in rollout.layers:
        layer.self_attn.indexer.register_forward_hook(lambda _, __, output: picks.append(output[0]))

    class Generate(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["input_ids"]
            rollout(torch.tensor([[*prompt, 5, 6]]))
            picks[-1] = torch.arange(TOP_K, dtype=torch.int32).expand_as(picks[-1])
            exported = base64.b64encode(torch.stack(picks, dim=1).numpy().tobytes()).decode()
            self.send_response(http.HTTPStatus.OK)
            self.end_headers()
            self.wfile.write(
                json.dumps({"output_ids": [5, 6, 7], "meta_info": {"indexer_topk": exported}}).encode()
            )

    with http.server.HTTPServer((HOST, 0), Generate) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        *own, spoilt = shares(tmp_path, server.server_port)
    assert min(own) > 95 > 80 > spoilt


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("sgl_kernel"), reason="needs an SGLang that can serve")
def test_the_example_finds_sglangs_picks(tmp_path, shares):
    server, model = Sglang(), tmp_path / "model"
    models.write_model(model, models.small_config(models.find_config("glm-5")), "sglang")
    variable, *_, deterministic, export = shlex.split(re.search(r"```bash\n(.*)", PAGE)[1])
    # These kernels need no library beside SGLang's own.
    arguments = {
        **dict.fromkeys(("dsa_prefill_backend", "dsa_decode_backend"), "flashmla_sparse"),
        **{"kv_cache_dtype": "bfloat16", "sampling_backend": "pytorch", "grammar_backend": "none"},
    }
    command = [*server.command(harness.Launch(model, engine_arguments=arguments)), deterministic, export]
    variables = os.environ | harness.LOOPBACK | dict([variable.split("=")])
    with process_group(command, variables, tmp_path / "server.log") as process:
        server.wait_until_ready(process)
        first, *later = shares(model, server.port)
    # Picks at random would share about 70%.
    assert first > 98
    assert min(later) > 90
