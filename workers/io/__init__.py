"""Places for files: disks, buckets and the driver's file server."""
