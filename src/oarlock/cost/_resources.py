"""The resources in which the cost model counts work.

A kernel's time is the sum of what it uses of each resource, times that resource's price in seconds.
The names are stored: they are the keys of `Hardware.unit_seconds`, in users' TOML files and in the
saved calibration.
"""

#: Each resource, with what one unit of it is.
RESOURCES = {
    "matmul": "a FLOP of a matrix product",
    "transposed_matmul": "a FLOP of a product whose left operand a CPU reads transposed",
    "convolution": "a FLOP of a convolution",
    "transposed_convolution": "a FLOP of a convolution with a transposed or dilated input",
    "vector": "an elementwise operation on one element",
    "transcendental": "an exp, a tanh or the like of one element",
    "reduction": "an element that is reduced",
    "window": "an element of a pooling window",
    "search": "an element of a window that is searched for the position of its maximum",
    "running": "an element of a cumulative sum or of an argmax",
    "shuffle": "an element that is moved together with its neighbours in memory",
    "transpose": "an element that is moved away from its neighbours in memory",
    "gather": "a gathered element",
    "scatter": "a scattered element",
    "taps": "a run of channels that a convolution reads",
    "matrices": "a matrix in a batched product",
    "sort": "a comparison in a sort",
    "index": "a gathered or scattered row",
    "row": "a gathered or scattered row of an array that is larger than the cache",
    "memory": "a byte that a loop moves to or from main memory",
    "cached": "a byte that a loop finds in a CPU's cache",
    "operands": "a byte of the operands or the result of a single matrix product",
    "packed": "a byte of the operands or the result of a batched product or a convolution",
    "fresh": "a byte of memory that a call touches for the first time",
    "kernel": "a kernel launch",
    "call": "a call of a compiled function",
    "wake": "a call that is large enough to wake a CPU's other threads",
}

#: The resources that make up memory time. All others make up compute time.
MEMORY = ("memory", "cached", "operands", "packed", "fresh", "row")
#: The resources that an accelerator's matrix units provide.
PRODUCTS = ("matmul", "transposed_matmul", "convolution", "transposed_convolution")
#: The resources that cost the full time of a byte in main memory.
STREAMED = ("memory", "operands", "packed")
