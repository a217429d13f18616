"""Where the data decides a size or a branch: the cutting of a graph into regions that can each be lowered."""
