"""What stands behind `phaseline.testing`."""
