import os
import subprocess
import sys
from pathlib import Path


def test_on_eight_devices():
    file = Path(__file__).with_name("on_eight_devices.py")
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
    environment["XLA_FLAGS"] += " --xla_backend_optimization_level=0"  # LLVM's; SPMD is as ever.
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", file]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stdout
