"""Cost, energy, traces and budgets."""

from ..base.spans import span, step
from ..base.traces import tracing
from .benchmark import CostPerformanceBenchmark
from .checking import CheckReport, check
from .comparing import Comparison, compare
from .devices import ComputeDevice, CpuInfo, GpuInfo, ModelParadigm, SimdCapability
from .frontier import BenchmarkEntry
from .metrics import CostMetrics, EnergyMetrics
from .profiles import op_times

__all__ = [
    "BenchmarkEntry",
    "CheckReport",
    "Comparison",
    "ComputeDevice",
    "CostMetrics",
    "CostPerformanceBenchmark",
    "CpuInfo",
    "EnergyMetrics",
    "GpuInfo",
    "ModelParadigm",
    "SimdCapability",
    "check",
    "compare",
    "op_times",
    "span",
    "step",
    "tracing",
]
