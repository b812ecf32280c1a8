"""Finding out what a module computes, by running its own code on symbols instead of tensors."""
