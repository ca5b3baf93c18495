"""Report the devices and CPU instructions that TensorFlow uses on this machine."""

import os
import re
import subprocess
import sys
from typing import Any

import tensorflow as tf

from tabular.estimator import IS_ONEDNN_ENABLED

PROBE_SCRIPT = "import tensorflow as tf; tf.nn.relu(tf.ones((256, 256)) @ tf.ones((256, 256)))"


def get_tensorflow_info() -> dict[str, Any]:
    """Run a child process and parse its log, the only output that names the instruction sets."""
    environment = os.environ | {
        "TF_CPP_MIN_LOG_LEVEL": "0",
        "TF_ENABLE_ONEDNN_OPTS": str(int(IS_ONEDNN_ENABLED)),
        "ONEDNN_VERBOSE": "1",
    }
    child = subprocess.run(
        [sys.executable, "-c", PROBE_SCRIPT], env=environment, capture_output=True, text=True
    )
    log = child.stdout + child.stderr
    matmul_match = re.search(r"cpu,isa:(.*)", log)
    unused_match = re.search(
        r"To enable the following instructions: (.*?), in other operations", log
    )
    return {
        "gpus": [device.name for device in tf.config.list_physical_devices("GPU")],
        "onednn": IS_ONEDNN_ENABLED,
        "matmul_instructions": matmul_match[1].strip() if matmul_match else None,
        "instructions_unused_elsewhere": unused_match[1].split() if unused_match else [],
    }
