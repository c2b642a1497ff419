# ruff: noqa: F811

import pytest

from tests.patches.sglang.support import start  # noqa: F401

# isort: split
from indexfuse.plugin.entry import startup_of
from tests.patches.support import ask_doctor

pytestmark = pytest.mark.slow

RESOLVED = {"attention_backend": "dsa", "dsa_prefill_backend": "flashmla_sparse", "dsa_decode_backend": "fa3"}
CHANGES = {
    "--indexfuse": {},
    "--enable-deterministic-inference": {"enable_deterministic_inference": True},
    "--cpu-offload-gb 1": {"cpu_offload_gb": 1},
    "--dsa-topk-backend torch": {"dsa_topk_backend": "torch"},
}


def decisions(report):
    """A worker that shares its process with the launcher finds that one's patches in place already."""
    return [each for each in report.outcomes if each.patch != "invariant-arguments"]


def test_doctor_decides_as_a_worker_does(start, tmp_path):
    reports = []
    for arguments in CHANGES.values():
        start(**RESOLVED, **arguments)
        reports.append(startup_of("sglang").report)
    lines = [*CHANGES, "--tp 8 --ep 8 --enable-deterministic-inference", "--no-such-flag"]
    answers = ask_doctor(tmp_path, "sglang", [[str(tmp_path), *line.split()] for line in lines])
    *alike, untried, mistyped = answers
    assert [decisions(each.report) for each in alike] == [*map(decisions, reports)]
    assert [each.enabled for each in alike] == [True, False, False, False]
    assert "not known to be batch-invariant with expert parallelism" in untried.refusal
    assert "--no-such-flag" in mistyped.error


def test_another_gpu_gets_its_own_answer(start, tmp_path):
    start()
    (answer,) = ask_doctor(tmp_path, "sglang", [[str(tmp_path), "--tp", "8"]], arch=100)
    assert (answer.report.mode.path, answer.report.mode.reason) == ("selection alone", "not a Hopper GPU")
