"""From file images to tasks, with no I/O."""
