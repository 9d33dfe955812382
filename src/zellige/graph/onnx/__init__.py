"""ONNX models as graphs: `importer` walks the nodes, `converters` write each, `folding` computes sizes."""
