"""The parts that transformers are composed from: attention, MLPs, norms, blocks, and a vision encoder."""
