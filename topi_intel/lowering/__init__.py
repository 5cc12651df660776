"""TIR passes from a scheduled function to OpenCL with sub-group intrinsics. Nothing here knows an operator."""
