"""The DataModule: the pack schedule, crops, masks and packed batches."""
