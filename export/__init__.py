"""From a checkpoint to a bundle: ONNX stages that are checked twice, a probe and a report."""
