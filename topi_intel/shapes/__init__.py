"""Sizes that are known only at run time, and their form in TVM."""
