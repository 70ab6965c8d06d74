"""Run Python with a pretend GPU, which its child processes have too.

python -m scripts.testbed.pretend_gpu -m orchestrator quantize ...
"""

import os
import sys

from scripts.testbed.pretend_gpu.build import environment

os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | environment())
