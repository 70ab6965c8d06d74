# MXFP4 weights alone.
scheme: MXFP4A16
