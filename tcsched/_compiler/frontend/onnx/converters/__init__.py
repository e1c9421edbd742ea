"""A converter for each ONNX operator, by family. Each module has a table, `CONVERTERS`."""
