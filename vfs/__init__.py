"""The versioned file system: blobs by digest, manifests by position, and an attempt's workspace."""
