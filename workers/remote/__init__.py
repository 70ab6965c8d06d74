"""Reading the source and writing results from a node that shares no disk with the driver."""
