"""What `ol.Reader` spends on each of the small files that a pattern matches, at any commit."""

import glob
import json
import sys
import time

from oarlock import Reader

files = glob.glob(sys.argv[1])
columns = {"clicked": bool, "site": str, "ad": str, "hour": int, "[red]noise": float}
start = time.perf_counter()
rows = Reader(sys.argv[1], columns, 4096, shuffle=True).rows
milliseconds = 1000 * (time.perf_counter() - start) / len(files)
print(json.dumps({"files": len(files), "rows": rows, "ms a file": milliseconds}))
