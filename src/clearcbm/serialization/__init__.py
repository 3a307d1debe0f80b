"""Model files, migrations, prediction records and ONNX."""
