"""What each matrix must hold, once the checkpoint's smoothings and rotations are applied to the original."""
