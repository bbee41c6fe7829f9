"""One decoder for every family: a spec says which parts it has, and the loader fills them."""
