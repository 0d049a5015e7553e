"""What a dry run changes in torch: its peers, its checkpoints and its backward passes."""
