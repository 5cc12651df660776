"""An import path that the manual has shown. The templates are in `kernels`."""
