"""From anchors and formulas to kernels: fusion, layouts, packed weights, definitions and schedules."""
