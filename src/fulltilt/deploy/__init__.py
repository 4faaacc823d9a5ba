"""A trained policy outside the training loop: as NumPy functions, or as an ONNX graph."""
