"""Other libraries' arrays. No such library is imported here: an argument of its type shows that it is loaded."""
