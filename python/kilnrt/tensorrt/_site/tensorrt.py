"""With this folder on the path, `import tensorrt` means Kiln."""

import sys

import kilnrt.tensorrt

sys.modules[__name__] = sys.modules[f"{__name__}.tensorrt"] = kilnrt.tensorrt
