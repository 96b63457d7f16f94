"""Saving and loading an agent's state, migrating older formats, and exporting to ONNX."""
