"""From a module of kernels to the plan that the runtime executes: tracing, lowering, memory and index checks."""
