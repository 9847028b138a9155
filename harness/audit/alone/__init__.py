"""What a checkpoint shows without its original."""
