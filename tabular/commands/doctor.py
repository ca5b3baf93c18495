"""`doctor`: report the installed versions and the hardware resources, and check them."""

import platform
import shutil
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import proclimits
import psutil

from tabular.findings import Check, Finding, sort_by_severity
from tabular.messages import Option
from tabular.results import DoctorResult
from tabular.util import machine, optional

REPORTED_PACKAGES = (
    "tabular-estimator",
    "tensorflow",
    "tensorflow-estimator",
    "tf-keras",
    "pyarrow",
    "numpy",
    "pandas",
)
SIMD_CPU_FLAGS = ("avx", "avx2", "fma", "avx512f", "avx512_bf16", "amx_bf16", "asimd", "sve")
BYTES_PER_GB = 1e9
MIN_CORE_COUNT = 2
MIN_AVAILABLE_MEMORY_GB = 1.2
MIN_FREE_DISK_GB = 10

CORES_CHECK = Check(
    "cores", "Parsing is the bottleneck for large files, and it uses up to eight cores."
)
MEMORY_CHECK = Check("memory", "Training needs about 1 GB.")
DISK_CHECK = Check(
    "disk",
    [
        "The cache takes 4 bytes per numeric value and 8 per categorical value.",
        t"Pass {Option('cache_dir')} to put it on another disk.",
    ],
)
GPU_CHECK = Check(
    "gpu", "An NVIDIA driver is installed: install the `gpu` extra under Python 3.14."
)


def _file_contains(path: str, text: str) -> bool:
    return Path(path).exists() and text in Path(path).read_text()


def _get_tensorflow_info() -> dict[str, Any]:
    if not optional.has_tensorflow():
        return {}
    from tabular.estimator.environment import get_tensorflow_info

    return get_tensorflow_info()


def _get_package_versions() -> dict[str, str]:
    versions = {
        distribution.name: distribution.version
        for distribution in distributions()
        if distribution.name in REPORTED_PACKAGES
    }
    return dict(sorted(versions.items()))


def _get_memory_bytes() -> tuple[int, int]:
    """Return the total and the available memory, within any container limit."""
    memory = psutil.virtual_memory()
    if budget := proclimits.get_memory_budget():
        return budget.limit, min(budget.available, memory.available)
    return memory.total, memory.available


def _check_gpu(tensorflow_info: dict[str, Any]) -> Finding:
    if not tensorflow_info:
        return GPU_CHECK.to_skipped_finding("TensorFlow is not installed for this Python.")
    gpu_count = len(tensorflow_info.get("gpus", []))
    has_unused_driver = shutil.which("nvidia-smi") and not gpu_count
    return GPU_CHECK.to_finding(has_unused_driver, f"GPUs visible to TensorFlow: {gpu_count}.")


def run_doctor_command() -> DoctorResult:
    tensorflow_info = _get_tensorflow_info()
    core_count = machine.get_core_count()
    total_memory_bytes, available_memory_bytes = _get_memory_bytes()
    available_memory_gb = available_memory_bytes / BYTES_PER_GB
    free_disk_gb = shutil.disk_usage(".").free / BYTES_PER_GB
    environment = {
        "python": platform.python_version(),
        "versions": _get_package_versions(),
        "cores": core_count,
        "memory_gb": round(total_memory_bytes / BYTES_PER_GB, 1),
        "available_memory_gb": round(available_memory_gb, 1),
        "free_disk_gb": round(free_disk_gb, 1),
        "cpu_vector_flags": [
            flag for flag in SIMD_CPU_FLAGS if _file_contains("/proc/cpuinfo", f" {flag} ")
        ],
        **tensorflow_info,
        "tcmalloc": _file_contains("/proc/self/maps", "libtcmalloc"),
    }
    findings = [
        CORES_CHECK.to_finding(core_count < MIN_CORE_COUNT, f"Usable cores: {core_count}."),
        MEMORY_CHECK.to_finding(
            available_memory_gb < MIN_AVAILABLE_MEMORY_GB,
            f"{available_memory_gb:.1f} GB of memory are available.",
        ),
        DISK_CHECK.to_finding(
            free_disk_gb < MIN_FREE_DISK_GB,
            f"{free_disk_gb:.0f} GB of disk are free in the working directory.",
        ),
        _check_gpu(tensorflow_info),
    ]
    return DoctorResult(environment=environment, findings=sort_by_severity(findings))
