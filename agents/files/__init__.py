"""An agent's state on disk, what older formats meant, and ONNX."""
