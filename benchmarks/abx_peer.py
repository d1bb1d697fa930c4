"""fastabx's side of benchmarks/abx.py, which runs this in fastabx's own environment."""

import json
import sys
import time

from fastabx import zerospeech_abx

items, folder, context, distance, rate = sys.argv[1:]
options = {"context": context, "distance": distance, "frequency": int(rate), "device": "cpu", "progress": False}
start, cpu_start = time.perf_counter(), time.process_time()
errors = [
    100 * zerospeech_abx(items, folder, speaker=speaker, max_size_group=None, max_x_across=None, **options)
    for speaker in ("within", "across")
]
print(json.dumps([errors, time.perf_counter() - start, time.process_time() - cpu_start]))
