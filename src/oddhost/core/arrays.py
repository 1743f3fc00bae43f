"""Type aliases for NumPy arrays of any shape."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

BoolArray = NDArray[np.bool_]
Float32Array = NDArray[np.float32]
Float64Array = NDArray[np.float64]
FloatArray = NDArray[np.floating[Any]]
IndexArray = NDArray[np.intp]
Int8Array = NDArray[np.int8]
Int64Array = NDArray[np.int64]
ObjectArray = NDArray[np.object_]
StructuredArray = NDArray[np.void]
UInt8Array = NDArray[np.uint8]
