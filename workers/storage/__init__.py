"""Files that a run keeps."""
