"""ONNX models. Most operators go to TVM's converters; the modules here hold the rest."""
