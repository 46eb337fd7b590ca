"""Other libraries' arrays. None of those libraries is imported here: an argument of its type shows that it is loaded."""
