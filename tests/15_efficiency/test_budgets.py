"""Traces, and every part of the budgets file: each check passes on one run, and fails on another."""

import http.server
import json
import multiprocessing
import os
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import entrenar as en
from entrenar.base import spans, traces
from entrenar.base.files import write_text
from entrenar.base.traces import Span, Trace, merged, read_traces, write_trace
from entrenar.efficiency import check, span, step, tracing
from support import ROOT, chats, python, touch_fresh_pages, write_rows


def budgets(text):
    Path("budgets.toml").write_text(text.replace("; ", "\n"))
    return "budgets.toml"


def rule(kind, keys, name="limit"):
    return f'[[assertion]]; name = "{name}"; type = "{kind}"; {keys}; '


def outcome(text, run="run"):
    return check(run, budgets(text)).checks[-1]


def failures(text, run="run"):
    return [each.name for each in check(run, budgets(text)).checks if each.status == "failed"]


class Meddling(en.training.Callback):
    """Call a function in the forward pass of one step, or of all."""

    def __init__(self, function, at=None):
        self.function, self.at = function, at

    def on_start(self, trainer):
        loss = trainer.model.loss

        def meddled(batch):
            total, count = loss(batch)
            changed = self.function(total) if self.at in (None, trainer.step + 1) else None
            return changed if isinstance(changed, en.Tensor) else total, count

        trainer.model.loss = meddled


def add_zeros(count):
    return lambda total: sum([0.0] * count, total)


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_reference_run_keeps_to_its_budgets(job):
    """With RECORD_GOLDEN set, as `make golden` does, it becomes the golden run."""
    report = check(
        en.train(job),
        ROOT / "tests/reference/budgets.toml",
        record_golden="RECORD_GOLDEN" in os.environ,
        force=True,
    )
    assert report.passed and len(report.checks) == 8, f"{report}\nIf the change is meant, run `make golden`."


def test_a_trace_has_steps_operations_and_files_and_no_folder_of_this_machine(job, cli):
    run = en.train(job, ["training.checkpoint.save_every=2"])
    text = Path("run/trace.json").read_text()
    events = [event for event in json.loads(text)["traceEvents"] if event["ph"] == "X"]
    found = {(event["cat"], event["name"]) for event in events}
    assert {
        ("phase", "optimizer"),
        ("forward", "attention"),
        ("backward", "attention"),
        ("file", "read train.jsonl"),
    } <= found
    assert ("file", "write checkpoints/step-2/state.json") in found and '"/' not in text and " /" not in text
    for event, record in zip((event for event in events if event["cat"] == "step"), run.steps, strict=True):
        assert event["args"]["step"] == record["step"] and event["dur"] >= record["seconds"] * 1e6
    table = en.efficiency.op_times(run).set_index("op")
    lengths = [event["dur"] / 1000 for event in events if event["cat"] == "step"]
    assert table.calls["attention"] == 2 and table.total_ms.sum() == pytest.approx(np.mean(lengths[1:]))
    assert "attention" in cli("check", "run", "--trace", "all.json").out
    assert len(json.loads(Path("all.json").read_text())["traceEvents"]) == len(events) + 1
    assert "--force" in cli("check", "run", "--trace", "all.json", status=2).err
    assert "own traces" in cli("check", "run", "--trace", "run/trace.all.json", status=2).err


@pytest.mark.usefixtures("here")
def test_a_long_run_has_a_small_trace_that_knows_its_worst_steps():
    x = en.Tensor(1.0, requires_grad=True)
    with tracing("run"):
        for number in range(1, 20_001):
            with step(number), span("forward", "phase"), spans.file_span("write", f"{number}.txt"):
                add_zeros(30_000 if number == 12_346 else 1)(x).relu()
            with span("between"):
                pass
    (trace,) = read_traces("run")
    assert (
        Path("run/trace.json").stat().st_size < 400_000
        and 4 < len(trace.sampled) <= 8
        and trace.sampled[-1] > 15_000
    )
    assert (trace.totals.steps, trace.totals.busiest_step, trace.totals.most_spans) == (
        20_000,
        12_346,
        30_002,
    )
    assert {"add", "relu"} < {each.name for each in trace.spans} and 12_346 in {
        each.step for each in trace.spans
    }


def test_critical_path(job):
    en.train(job, ["training.max_steps=30"], callbacks=[Meddling(lambda _: time.sleep(0.3), at=22)])
    found = outcome(rule("critical_path", "max_duration_ms = 299"))
    assert found.status == "failed" and found.value >= 300 and 22 not in read_traces("run")[0].sampled
    assert outcome(rule("critical_path", f"max_duration_ms = {found.value}")).status == "passed"


def test_span_count_and_what_a_violation_does(job, cli):
    en.train(job, ["data.val=null"])
    count = outcome(rule("span_count", "max_spans = 10000")).value
    en.train(
        job,
        ["data.val=null"],
        force=True,
        callbacks=[Meddling(lambda total: write_text("note.txt", "") or add_zeros(7)(total))],
    )
    for keys, status, shown in [
        (f"max_spans = {count + 8}", 0, "PASS"), (f"max_spans = {count + 7}", 1, "FAIL"),
        ("max_spans = 1; fail_on_violation = false", 0, "WARN"), ("max_spans = 1; enabled = false", 0, "no check"),
    ]:  # fmt: skip
        assert shown in cli("check", "run", "--budgets", budgets(rule("span_count", keys)), status=status).out


def test_memory_usage(job):
    small = en.train(job).summary["peak_memory_bytes"]
    allocated = outcome(limit := rule("memory_usage", 'max_bytes = 5e7; tracking_mode = "allocations"'))
    assert allocated.status == "passed"
    en.train(job, force=True, callbacks=[Meddling(lambda _: (np.ones(25_000_000), touch_fresh_pages()))])
    assert (found := outcome(limit)).status == "failed" and found.value == pytest.approx(
        allocated.value + 2e8, rel=0.01
    )
    found = outcome(rule("memory_usage", f'max_bytes = {small + 10**8}; tracking_mode = "rss"'))
    assert found.status == "failed" and found.value >= 0.99 * en.Run("run").summary["peak_memory_bytes"]
    with tracing("own"), step(1):
        pass
    assert (found := outcome(limit, "own")).status == "failed" and "no measure" in found.message


def test_a_resumed_run_keeps_its_worst_step(job):
    keep = ["training.checkpoint.save_every=1"]
    en.train(job, [*keep, "training.max_steps=2"], callbacks=[Meddling(add_zeros(500), at=2)])
    en.train(job, [*keep, "training.max_steps=4"], resume=True)
    assert "in step 2" in outcome(rule("span_count", "max_spans = 500")).message and read_traces("run")[
        0
    ].sampled == [3, 4]


def test_tight_loop(job):
    en.train(job)
    assert outcome(limit := rule("anti_pattern", 'pattern = "TightLoop"')).value == 0
    for count in 4000, 15_000:  # more than are kept
        en.train(job, force=True, callbacks=[Meddling(add_zeros(count))])
        assert outcome(limit).status == "failed"
    assert outcome(rule("anti_pattern", 'pattern = "tight_loop"; threshold = 1')).status == "passed"


def write_ranks(*works, heard=10):
    """One made-up step in which each rank works for so many milliseconds, and then waits for the others."""
    for rank, work in enumerate(works):
        end = max(works) * 10**6
        made = [
            Span("forward", "phase", 0, work * 10**6, 5 + 2 * rank, 1), Span("sum", "communication", work * 10**6, end, heard + rank, 1),
            Span("step", "step", 0, end, 20, 1),
        ]  # fmt: skip
        write_trace(Path("run"), Trace(f"rank-{rank}", made, spans.Totals(steps=1), [1]))


@pytest.mark.usefixtures("here")
def test_god_process():
    limit = rule("anti_pattern", 'pattern = "GodProcess"')
    for works, status, share in [
        ([90], "passed", 0),
        ([100, 98], "passed", 0.51),
        ([10, 100, 10], "failed", 14 / 15),
    ]:
        write_ranks(*works)
        assert (found := outcome(limit)).status == status and found.value == pytest.approx(share)
    assert "rank-1" in found.message


@pytest.mark.usefixtures("here")
def test_clocks_that_break_causal_order():
    for heard, message in (
        (10, "in causal order"),
        (7, "before all have entered"),
        (30, "does not always rise"),
    ):
        write_ranks(10, 20, heard=heard)
        assert message in (found := outcome("[lamport_clock]")).message and (found.status == "passed") == (
            heard == 10
        )


def child_work():
    with span("in the child"):
        pass


EXEC = """import sys
from entrenar.base.traces import tracing
from entrenar.base.spans import span
with tracing("run", "helper", variable="TICKS"), span("in the child"): pass"""


class Spawning(en.training.Callback):
    def on_step(self, trainer, record):
        if trainer.step == 2:
            (child := multiprocessing.get_context("fork").Process(target=child_work)).start()
            child.join()
            python(EXEC)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
@pytest.mark.parametrize(("fork", "exec"), [("true", "false"), ("false", "true")])
def test_the_clock_reaches_child_processes_as_asked(job, fork, exec):
    file = budgets(
        f'[lamport_clock]; env_var = "TICKS"; propagate_across_fork = {fork}; propagate_across_exec = {exec}'
    )
    en.train(job, [f"monitoring.budgets={file}"], callbacks=[Spawning()])
    order = [(process, each.name, each.step) for process, each in merged(read_traces("run"))]
    for process, handed in ("main-child-1", fork), ("helper", exec):
        assert (order.index((process, "in the child", 0)) > order.index(("main", "optimizer", 2))) == (
            handed == "true"
        )
    assert "TICKS" not in os.environ and failures("[lamport_clock]") == ["causal order"] * (fork == "false")


def test_the_clock_can_be_off(job):
    en.train(job, [f"monitoring.budgets={budgets('[lamport_clock]; enabled = false')}"])
    assert (
        not any(each.clock for each in read_traces("run")[0].spans)
        and "was off" in outcome("[lamport_clock]").message
    )


def test_compression_loses_nothing(job):
    en.train(job, callbacks=[Meddling(add_zeros(200))])
    file, (before,) = Path("run/trace.json"), read_traces("run")
    size = file.stat().st_size
    assert size > 102_400
    for text in "[compression]; enabled = false", f"[compression]; min_file_size_kb = {size / 1024}":
        assert check("run", budgets(text)).passed and file.stat().st_size == size
    check("run", budgets('[compression]; algorithm = "RLE"'))
    assert file.stat().st_size < size / 3 and read_traces("run") == [before]
    en.train(job, ["monitoring.budgets=budgets.toml"], force=True, callbacks=[Meddling(add_zeros(200))])
    assert json.loads(file.read_text())["compression"] == "rle"


EVERY = (
    '[semantic_equivalence]; baseline_dir = "kept/golden"; check_write_patterns = true; check_file_operations = true; '
    "check_output_correctness = true; check_memory_allocations = true; "
)


def test_golden_traces(job, cli):
    def broken(*settings, meddling=None):
        en.train(job, settings, force=True, callbacks=[Meddling(meddling)] if meddling else [])
        return failures(EVERY)

    en.train(job)
    assert "--record-golden" in cli("check", "run", "--budgets", budgets(EVERY), status=2).err
    cli("check", "run", "--budgets", "budgets.toml", "--record-golden")
    assert "--force" in cli("check", "run", "--budgets", "budgets.toml", "--record-golden", status=2).err
    assert "baseline_dir" in cli("check", "run", "--record-golden", status=2).err
    write_rows("renamed.jsonl", chats(10))
    assert broken("data.train=renamed.jsonl") == ["file operations"]
    assert (
        broken(meddling=add_zeros(10)) == ["matching spans"]
        and failures(EVERY + "min_confidence = 0.5") == []
    )
    assert broken(meddling=lambda _: np.ones(500_000)) == ["memory allocations"]
    assert broken(
        meddling=lambda _: write_text("run/summary.json", Path("run/summary.json").read_text())
    ) == ["write patterns"]
    assert (
        broken("optimizer.lr=0.011") == ["output correctness"] and "loss at step 2" in outcome(EVERY).message
    )
    assert "matching spans" in broken("training.max_steps=6")
    assert (
        failures(EVERY + "[ci]; compare_with_baseline = false") == failures(EVERY + "enabled = false") == []
    )
    assert broken() == []
    shutil.copytree("run", "golden")  # a run's folder serves too
    assert outcome("[ci]; compare_with_baseline = true").value == 1
    model = en.load_model("run")
    next(p for name, p in model.named_parameters() if "lora_B" in name).data[0, 0] += 1e-3
    en.lora.save(model, "run/adapter", force=True)
    assert failures(EVERY) == ["output correctness"] and "lora_B" in outcome(EVERY).message


def test_the_speed_up_allows_for_the_spread_of_step_times(job):
    def took(*seconds):
        write_rows(
            "run/metrics.jsonl", [{"step": n, "loss": 1.0, "seconds": s} for n, s in enumerate(seconds, 1)]
        )

    en.train(job)
    took(60, 2, 2, 2)
    check("run", budgets("[semantic_equivalence]"), record_golden=True)
    for seconds, bound, broken in [
        ((9, 1, 1, 1), "min = 2", False), ((9, 1, 1, 1), "min = 2.1", True), ((9, 1, 1, 1), "max = 1.9", True),
        ((9, 0.6, 1, 1.4), "min = 2.1", False), ((9, 0.6, 1, 1.4), "max = 1.9", False), ((9, 0.6, 1, 1.4), "min = 2.6", True),
    ]:  # fmt: skip
        took(*seconds)
        assert failures(f"[semantic_equivalence]; expected_speedup_{bound}") == ["speed-up"] * broken


def test_the_report_and_fail_fast(job, cli):
    en.train(job)
    rules = rule("span_count", "max_spans = 1", "first") + rule(
        "critical_path", "max_duration_ms = 0", "second"
    )
    for fast, names in ("false", ["first", "second"]), ("true", ["first"]):
        file = budgets(
            f'{rules}[ci]; fail_fast = {fast}; export_format = "json"; export_path = "out/report.json"'
        )
        printed = json.loads(cli("check", "run", "--budgets", file, "--json", status=1).out)
        assert printed == json.loads(Path("out/report.json").read_text()) and printed["passed"] is False
        assert [each["name"] for each in printed["checks"]] == names
    assert check("run", budgets('[ci]; export_path = "out"')).passed and Path("out/check.json").exists()
    assert (
        "--force"
        in cli("check", "run", "--budgets", budgets('[ci]; export_path = "val.jsonl"'), status=2).err
    )


def test_budgets_in_a_manifest(job, cli):
    setting = ["--set", "monitoring.budgets=budgets.toml"]
    assert "monitoring.budgets: there is no file" in cli("train", job, *setting, status=2).err
    budgets(rule("span_count", "max_span = 1"))
    assert "max_spans" in cli("train", job, *setting, status=2).err and not Path("run").exists()
    assert "max_spans" in cli("validate", job, *setting, status=2).err
    budgets(rule("span_count", "max_spans = 1"))
    assert "FAIL  limit" in cli("train", job, *setting, status=1).err
    assert (
        en.Run("run").status == "completed"
        and en.load_model("run")
        and "failed" in Path("run/check.json").read_text()
    )
    budgets(rule("span_count", "max_spans = 1000") + "[semantic_equivalence]")
    assert "WARN  golden trace" in cli("train", job, *setting, "--force").err


@pytest.fixture
def collector(monkeypatch):
    """An OTLP receiver on loopback, which accepts spans at the standard path alone."""
    received = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            received.extend(ExportTraceServiceRequest.FromString(body).resource_spans)
            self.send_response(200 if self.path == "/v1/traces" else 404)
            self.end_headers()

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", received
        server.shutdown()


def test_otlp(job, collector):
    url, received = collector
    section = f'[otlp]; service_name = "tuning"; endpoint = "{url}'
    began = time.time_ns()
    en.train(job, ["monitoring.budgets=" + budgets(section + '"')])
    assert not received  # it is off by default
    assert outcome(section + '"; enabled = true').status == "passed"
    assert {a.key: a.value.string_value for a in received[0].resource.attributes}["service.name"] == "tuning"
    sent = {each.span_id: each for batch in received for each in batch.scope_spans[0].spans}
    assert (
        len(sent) == len(read_traces("run")[0].spans) + 1
        and len({each.trace_id for each in sent.values()}) == 1
    )
    chain = [next(each for each in sent.values() if each.name == "attention")]
    while chain[-1].parent_span_id:
        chain.append(sent[chain[-1].parent_span_id])
    assert [each.name for each in chain] == ["attention", "forward", "step", "main"]
    assert began < chain[0].start_time_unix_nano < chain[0].end_time_unix_nano < time.time_ns()
    assert outcome(section + '/elsewhere"; enabled = true').status == "failed"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[assertions]]", "Did you mean 'assertion'?"),
        ("[assertion]", "double brackets"),
        ("a = ", "not valid TOML"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("#" * 100_001, "over the limit"),
        ('[[assertion]]; type = "span_count"', "name: is missing"),
        (rule("speed", ""), "assertion 1 type: 'speed'"),
        (rule("span_count", ""), "needs max_spans"),
        (rule("span_count", "max_spans = 1; max_bytes = 1"), "max_bytes is not a key of the type"),
        (rule("span_count", "max_spans = -1"), "max_spans"),
        (rule("span_count", "max_spans = nan"), "max_spans"),
        (rule("span_count", "max_spans = true"), "max_spans"),
        (rule("anti_pattern", 'pattern = "Blob"'), "GodProcess"),
        ("[semantic_equivalence]; expected_speedup_min = 2; expected_speedup_max = 1", "Swap"),
        ('[compression]; algorithm = "zip"', "rle"),
        ('[ci]; export_format = "xml"', "json"),
        ('[lamport_clock]; env_var = "A=B"', "env_var"),
    ],
    ids=lambda text: text[-25:],
)
@pytest.mark.usefixtures("here")
def test_a_bad_budgets_file(cli, text, message):
    assert (
        message in (error := cli("check", "run", "--budgets", budgets(text), status=2).err)
        and "budgets.toml" in error
    )


@pytest.mark.usefixtures("here")
def test_a_bad_trace(cli, monkeypatch):
    assert "no trace.json" in cli("check", "run", status=2).err
    write_ranks(5)
    Path("budgets.toml").write_bytes(
        rule("span_count", "max_spans = 9").replace("; ", "\r\n").encode("utf-16")
    )
    assert check("run", "budgets.toml").passed
    good = Path("run/trace.json").read_text()
    monkeypatch.setattr(traces, "MOST_SPANS", 10)
    monkeypatch.setattr(traces, "LARGEST_FILE", 5000)
    for old, new, message in [
        ('"format_version":1', '"format_version":2', "format 1"), ('"dur":5000.0', '"dur":NaN', "event 2"), ("}]", "", "not valid JSON"),
        ('"steps":1', '"steps":-1', "out of range"), ('"steps":1', '"steps":0', "no step"), ('"totals"', '"sums"', "lacks 'totals'"),
        ('"clock":5', f'"clock":5,"run":{[1] * 11}', "limit of 10 spans"), ("{", "{" + " " * 5000, "MiB"),
    ]:  # fmt: skip
        Path("run/trace.json").write_text(good.replace(old, new))
        assert message in cli("check", "run", status=2).err
    for name in "trace.json", "trace.copy.json":
        Path("run", name).write_text(good)
    assert "same process" in cli("check", "run", status=2).err
