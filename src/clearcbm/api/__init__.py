"""The public Python API: `ConceptBottleneck`, `Case` and `PrototypeClassifier`."""
