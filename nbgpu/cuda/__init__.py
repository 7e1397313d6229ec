"""The back end for real GPUs: the only code that calls the driver."""
