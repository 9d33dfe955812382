"""The commands `zellige demo` and `zellige bench`. Nothing here is public."""
