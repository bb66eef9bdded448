"""Input files, and the directories and globs that contain them."""
