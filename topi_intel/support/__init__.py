"""What any program needs: files, a cache, child processes, text. Nothing here imports TVM or ONNX."""
