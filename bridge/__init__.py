"""What passes between the engine and whatever runs a skill."""
