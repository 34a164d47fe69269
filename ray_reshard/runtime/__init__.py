"""Moving the bytes: the copy kernel, the executors and the commit."""
