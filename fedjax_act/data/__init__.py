"""Data sources, which do I/O, and partitions, batching and augmentation, which do not."""
