"""Follow a stored program, ONNX or TorchScript, from the observation to the action without running it."""
