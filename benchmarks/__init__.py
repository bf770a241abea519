"""Speed, memory and quality beside peers. Run each from the root: python -m benchmarks.NAME"""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
