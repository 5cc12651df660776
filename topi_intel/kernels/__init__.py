"""Every matcher and template. A template's definition and its schedule share a file. `builtin` registers them."""
