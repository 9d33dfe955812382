"""What stands between a traced function and a launch: backends, options, arguments, the cache."""
