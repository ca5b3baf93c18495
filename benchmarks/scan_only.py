"""Print the CPU time of the data scan, excluding the data checks.

python benchmarks/scan_only.py FILE [LABEL [CACHE_DIRECTORY]]
"""

import json
import sys
import time
from pathlib import Path

from tabular.config import CheckOptions
from tabular.data.scan import scan
from tabular.data.store.cache import CacheWriter
from tabular.training.scanning import open_data
from tabular.util import machine

machine.configure_process()
options = CheckOptions(label=sys.argv[2] if sys.argv[2:] else "label")
cache_writer = CacheWriter(Path(sys.argv[3]), allow_bfloat16=True) if sys.argv[3:] else None
thread_start_time = time.thread_time()
process_start_time = time.process_time()
scan.scan_sources(open_data(sys.argv[1], options), options, cache_writer)
main_thread_seconds = time.thread_time() - thread_start_time
process_seconds = time.process_time() - process_start_time
print(json.dumps({"main": main_thread_seconds, "whole": process_seconds}))
