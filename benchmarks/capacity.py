"""What the compiler says that a step needs, under the plan that jgemma chooses. No step is run.

python -m benchmarks.capacity llama-3.1-8b 400000 nf4
"""

import os
import sys

from benchmarks.trainers import Jgemma
from benchmarks.workload import Work

if __name__ == "__main__":
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", XLA_PYTHON_CLIENT_MEM_FRACTION="0.95")
    model, length, *quantize = sys.argv[1:]
    print(Jgemma(Work(model, rows=1, length=int(length)), *quantize).note)
