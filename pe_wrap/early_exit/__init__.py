"""Early exit: a policy by which one member answers the easy and ordinary examples, and the mixture the rest."""
