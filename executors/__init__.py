"""What runs skills, and what their authors import."""
