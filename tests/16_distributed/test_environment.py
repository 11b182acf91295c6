"""What other programs' environment variables mean to us, and systems that lack a call."""

import ctypes
import http.server
import os
import sys
import threading
from types import SimpleNamespace

import psutil
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from entrenar import InputError
from entrenar.base.memory import give_back_memory
from entrenar.base.spans import Totals
from entrenar.base.traces import Trace
from entrenar.distributed.world import World, launched
from entrenar.efficiency import GpuInfo, meters
from entrenar.efficiency.budgets import Otlp
from entrenar.efficiency.otlp import export_spans
from entrenar.kernels import threads

STEP = {"SLURM_STEP_NUM_TASKS": 4, "SLURM_PROCID": 0, "SLURM_TASK_PID": os.getppid()}
SHELL = STEP | {"SLURM_PTY_PORT": 40123}
PMI2 = {"PMI_JOBID": "7.0", "PMI_SIZE": 4, "PMI_RANK": 0}
LAUNCHES = {
    "srun": (STEP | PMI2, None, (0, 4)),
    "srun with PMIx": (STEP | {"SLURM_PROCID": 3}, None, (3, 4)),
    "sbatch": ({"SLURM_NTASKS": 4, "SLURM_PROCID": 0}, None, (0, 1)),
    "srun --pty bash": (SHELL, "/dev/pts/1", (0, 1)),
    "srun --pty --mpi=pmi2 bash": (SHELL | PMI2, "/dev/pts/1", (0, 1)),
    "a container in that shell": (SHELL | {"SLURM_TASK_PID": 2**30}, None, (0, 1)),
    "srun --pty entrenar": (SHELL | PMI2 | {"SLURM_TASK_PID": os.getpid()}, "/dev/pts/1", (0, 4)),
    "srun of a script in that shell": (SHELL | PMI2, None, (0, 4)),
    "mpiexec in that shell": (SHELL | PMI2 | {"PMI_SIZE": 2, "MPI_LOCALNRANKS": 2}, "/dev/pts/1", (0, 2)),
    "our own ranks in that shell": (SHELL | {"PMI_SIZE": 2, "PMI_RANK": 1}, "/dev/pts/1", (1, 2)),
    "mpirun in that shell": (SHELL | PMI2 | {"OMPI_COMM_WORLD_SIZE": 2, "OMPI_COMM_WORLD_RANK": 1}, "/dev/pts/1", (1, 2)),
}  # fmt: skip


@pytest.mark.parametrize("variables, terminal, place", LAUNCHES.values(), ids=LAUNCHES)
def test_a_command_typed_in_a_slurm_shell_runs_alone(monkeypatch, variables, terminal, place):
    monkeypatch.setattr(psutil.Process, "terminal", lambda _: terminal)
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    assert launched() == place


def test_ranks_wait_and_free_memory_without_the_calls_that_windows_lacks(monkeypatch):
    def gather(own, shown):
        shown[:] = own
        return SimpleNamespace(Test=[True, False].pop)

    monkeypatch.delattr(os, "sched_yield")
    monkeypatch.setattr(ctypes, "CDLL", os.fspath)  # which refuses None, as Windows does
    give_back_memory()
    assert World(SimpleNamespace(COMM_WORLD=SimpleNamespace(rank=0, size=1, Iallgather=gather))).meet(5) == [
        5
    ]


def test_threads_keep_within_the_cpu_quota(monkeypatch):
    monkeypatch.setattr(threads, "cpu_quotas", lambda: [8, 1])
    assert threads.usable_cores() == 1


UUIDS = ["GPU-aa10", "GPU-aa20", "GPU-bb30"]


@pytest.fixture
def cards(monkeypatch):
    """A stand-in for NVML with three cards of one kind. Each has as many bytes and joules as its number."""
    fake = SimpleNamespace(
        nvmlInit=list, nvmlShutdown=list, NVMLError=LookupError, nvmlDeviceGetCount=lambda: 3, nvmlDeviceGetHandleByIndex=int,
        nvmlDeviceGetName=lambda _: "A card", nvmlDeviceGetUUID=UUIDS.__getitem__, nvmlDeviceGetHandleByPciBusId=int,
        nvmlDeviceGetHandleByUUID={"MIG-cc40": 1}.get, nvmlDeviceGetMemoryInfo=lambda card: SimpleNamespace(total=card),
        nvmlDeviceGetTotalEnergyConsumption=lambda card: 1000 * card,
    )  # fmt: skip
    monkeypatch.setitem(sys.modules, "pynvml", fake)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return fake


@pytest.mark.parametrize(
    "visible, wanted",
    {"2, 0": [2, 0], "": [], "0,2,-1,1": [0, 2], "1,7,0": [1], "GPU-b,GPU-aa10": [2, 0], "GPU-aa": [], "MIG-cc40": [1]}.items(),
)  # fmt: skip
def test_cards_are_numbered_as_cuda_numbers_them(cards, monkeypatch, visible, wanted):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [(card.index, card.vram_bytes) for card in GpuInfo.here()] == list(enumerate(wanted))
    assert [GpuInfo.used_as(i).vram_bytes for i in range(len(wanted))] == wanted
    assert [meters._card_joules(i) for i in range(len(wanted) + 1)] == [*wanted, None]


def test_cuda_is_asked_for_the_order_of_unlike_cards(cards, monkeypatch):
    def get(device, number):
        device[0] = 2 - number
        return number > 2

    def bus(text, _, device):
        text.value = b"%d" % device.value

    cards.nvmlDeviceGetName = "Card {}".format
    monkeypatch.setattr(
        ctypes, "CDLL", lambda _: SimpleNamespace(cuInit=int, cuDeviceGet=get, cuDeviceGetPCIBusId=bus)
    )
    assert [card.name for card in GpuInfo.here()] == ["Card 2", "Card 1", "Card 0"]
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert GpuInfo.used_as(0).name == "Card 0"


def test_spans_go_where_the_standard_variables_say(monkeypatch):
    received = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            request = ExportTraceServiceRequest.FromString(
                self.rfile.read(int(self.headers["Content-Length"]))
            )
            about = {a.key: a.value.string_value for a in request.resource_spans[0].resource.attributes}
            received.append((self.path, self.headers["key"], about["service.name"]))
            self.send_response(200)
            self.end_headers()

    def sent(settings=None, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        assert export_spans([Trace("main", [], Totals(), [1], 10**18)], Otlp(**settings or {}))[0]
        return received.pop()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        assert sent(OTEL_EXPORTER_OTLP_ENDPOINT=f"{url}/all", no_proxy="127.0.0.1") == (
            "/all/v1/traces",
            None,
            "entrenar",
        )
        variables = {"OTEL_EXPORTER_OTLP_HEADERS": "key=k", "OTEL_SERVICE_NAME": "lab"}
        assert sent(OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=f"{url}/own", **variables) == ("/own", "k", "lab")
        written = {"endpoint": url, "service_name": "mine"}
        assert sent(written, OTEL_EXPORTER_OTLP_PROTOCOL="grpc") == ("/v1/traces", "k", "mine")
        with pytest.raises(InputError, match="only as http/protobuf"):
            sent()
        server.shutdown()
