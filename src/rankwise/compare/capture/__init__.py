"""Records a rank's tensors while the user's code trains. Everything here runs in the rank."""
