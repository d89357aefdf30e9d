"""Facts about a TPU's memory layout, which the table kernels follow and the cost model prices."""

#: The last axis of an array is stored in tiles of this many elements.
LANES = 128
#: The widest rows that the compiler gathers from an unpacked array without copying the array.
WIDEST_UNCOPIED = 56
