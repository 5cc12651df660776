"""Models from PyTorch. Only this package imports torch, and it loads no TVM."""
