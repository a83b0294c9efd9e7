"""From an ONNX model to Relax."""
