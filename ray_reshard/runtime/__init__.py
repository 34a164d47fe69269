"""Moving the bytes: running tasks, in threads or on Ray, and their checksums."""
