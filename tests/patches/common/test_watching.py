import logging
from types import SimpleNamespace

import pytest
import torch

from indexfuse import select_topk
from indexfuse.indexer.mode import Mode
from indexfuse.indexer.sharding import shards
from indexfuse.kernels.common.counters import CounterReader, Counters, counter_storage
from indexfuse.patches.common import fault_log, meter
from tests.support import DEVICE, TARGET, ints

LOG = logging.getLogger("toy")


@pytest.fixture
def clock():
    counter_storage(DEVICE)
    return SimpleNamespace(now=0.0)


def nan_row():
    select_topk(torch.full((1, 4), torch.nan, device=DEVICE), ints([4]), 2)


def look(watcher, clock, seconds):
    clock.now += seconds
    for _ in range(3):
        watcher.poll()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()


def test_faults_after_start_up_reach_the_log_at_most_once_an_interval(caplog, clock):
    log = fault_log.FaultLog(CounterReader(), LOG, 256 << 20, lambda: clock.now)
    for seconds in (0, fault_log.INTERVAL_SECONDS - 1):
        nan_row()
        look(log, clock, seconds)
    assert not caplog.records
    nan_row()
    look(log, clock, 1)
    assert ["2 rows with NaN scores" in record.message for record in caplog.records] == [True]


@pytest.mark.parametrize(
    ("counter", "minutes", "warnings"),
    [("overflow_rows", "0110110", 0), ("overflow_rows", "011110111", 1), ("redone_rows", "01111", 0)],
)
def test_only_a_full_scratch_that_lasts_is_logged_and_only_once(caplog, clock, counter, minutes, warnings):
    log = fault_log.FaultLog(CounterReader(), LOG, 64 << 20, lambda: clock.now)
    for rows in minutes:
        counter_storage(DEVICE)[Counters._fields.index(counter)] += int(rows)
        look(log, clock, fault_log.INTERVAL_SECONDS)
    assert ["fit in 64 MiB" in line and "INDEXFUSE_SCRATCH_MIB" in line for line in caplog.messages] == [
        True
    ] * warnings


def counts(samples):
    return {(name.removeprefix("indexfuse_"), *labels[3:]): value for name, labels, value in samples if value}


def test_the_meter_counts_from_the_first_step_and_catches_up_when_idle(clock, monkeypatch):
    variants = [7]
    monkeypatch.setattr(meter, "compiled_variants", lambda: variants[0])
    counted = meter.Meter(Mode(target=TARGET, engine_front_from=1024), (0, 1, 2), LOG, "", lambda: clock.now)
    nan_row()
    counted.step(nan_row, 1023)
    counted.step(lambda: shards.exchanges.update([shards.GATHERS]), 1024)
    variants[0] += 1
    look(counted, clock, meter.READ_SECONDS)
    assert {labels[:3] for _, labels, _ in counted.take()} == {("0", "1", "2")}
    assert counts(counted.take()) == {
        ("info", "0.1.0", "fused", "false"): 1,
        ("steps_total", "fused", "whole"): 1,
        ("steps_total", "the engine's front", "split"): 1,
        ("launches_total", "select"): 1,
        ("faults_total", "nan_rows"): 1,
        ("late_compiles_total",): 1,
    }


def test_an_idle_meter_leaves_the_device_alone(clock, monkeypatch):
    counted = meter.Meter(Mode(target=TARGET), (0, 0, 0), LOG, "", lambda: clock.now)
    counted.step(nan_row)
    look(counted, clock, meter.READ_SECONDS)
    monkeypatch.setattr(CounterReader, "request", lambda self: pytest.fail("it read again"))
    look(counted, clock, 100)
    assert counts(counted.take())["launches_total", "select"] == 1


@pytest.mark.parametrize("is_scraped", [False, True])
def test_metrics_that_nobody_takes_go_to_the_log(clock, caplog, is_scraped):
    caplog.set_level(logging.INFO, LOG.name)
    counted = meter.Meter(None, (0, 0, 0), LOG, "nobody asks", lambda: clock.now)
    for _ in range(3):
        counted.step(lambda: None)
        look(counted, clock, meter.LOG_SECONDS / 2)
        if is_scraped:
            counted.take()
    expected = "indexfuse: nobody asks, so its metrics are here: steps_total{stock,whole} 2."
    assert caplog.messages == [expected] * (not is_scraped)
