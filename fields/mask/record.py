"""How a mask is stored, which its field and its decoder both need to know."""

import numpy as np

#: The values of `codec`. PLAIN data is the labels, row by row. RUNS data is run-length encoded. It starts with
#: `height + 1` uint32: the number of each row's first run, and then the number of runs. Each run follows as a
#: uint16 length and a uint16 label.
PLAIN, RUNS = range(2)
MASK_RECORD = np.dtype([("data_ptr", "<u8"), ("height", "<u4"), ("width", "<u4"), ("codec", "u1")])

#: The record of `count` instance masks of one size. Their data starts with `count + 1` uint32: the number of each
#: instance's first run, and then the number of runs. Each run follows as two uint32: the position of its first pixel
#: and that after its last, counted row by row.
INSTANCES_RECORD = np.dtype([("data_ptr", "<u8"), ("count", "<u4"), ("height", "<u4"), ("width", "<u4")])
