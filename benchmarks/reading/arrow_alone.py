"""What Arrow alone spends on parsing a file of Criteo's form and dictionary-encoding it."""

import json
import resource
import sys
import time

import pyarrow as pa
import pyarrow.csv

names = [f"c{i}" for i in range(40)]
start, cpu_start = time.perf_counter(), time.process_time()
table = pyarrow.csv.read_csv(
    sys.argv[1],
    pyarrow.csv.ReadOptions(column_names=names),
    pyarrow.csv.ParseOptions(delimiter="\t"),
    pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
)
for column in table.columns:
    column.dictionary_encode()
figures = {
    "seconds": time.perf_counter() - start,
    "CPU seconds": time.process_time() - cpu_start,
    "peak MiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
}
print(json.dumps(figures))
