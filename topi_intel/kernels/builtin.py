"""Importing this registers the built-in templates and matchers.

The order counts. Of two templates that tie, the earlier is chosen. Of two matchers, the later sees a call first.
"""

import importlib

_MODULES = """
    attention.simd attention.xmx attention.match
    conv.match conv.direct conv.winograd conv.transposed conv.depthwise conv.xmx conv.xmx_halo conv.xmx_transposed
    matmul.match matmul.xmx matmul.simd matmul.low_bit matmul.low_bit_xmx
    reduce.match reduce.match_norm reduce.plain reduce.norm reduce.norm_bands reduce.pool reduce.softmax
    elementwise ragged attention.decoding
    composite conv.inverted conv.stem conv.excitation conv.xmx_inverted
"""

for _name in _MODULES.split():
    importlib.import_module(f"{__package__}.{_name}")
