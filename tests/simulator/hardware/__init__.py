"""Programs whose answers on a real GPU are on record, so that the simulator is compared with hardware everywhere."""
