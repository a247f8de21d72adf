"""Readers of ONNX, .nnet and VNN-LIB files."""
